"""Stores a sample of today's formats, from a real lab: make_sample.py DIRECTORY.

Run it when a format number grows, and never over an earlier sample. Its keys protect nothing.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from support import eventually
from support.containers import Runtime
from support.fabric import Fabric, pair, two_nodes

from pqslice.controller.runtime.state_directory import ReplacedMac, ReplacedMacs, StateDirectory
from pqslice.lab.ovn import REMOTES

_GATEWAY = {"node": "a", "method": "ppk", "psk_file": "full.psk", "mtu": 1400}
_CERTIFICATES = {"signature": "classical", "certificate_file": "gw.pem", "key_file": "gw.key", "ca_file": "ca.pem"}
LIMITS = {"slices": 5, "endpoints": 50, "guaranteed": "5G", "max": "4G", "dscp": 10}
LIMITS |= {"writes_per_minute": 60, "rekeys_per_minute": 2}
MINIMUM = {"kem": "ML-KEM-768", "ecdh": "P-384", "rekey": "5m", "rekey_bytes": "1TB", "psk_file": "acme.psk"}
EVERY_KEY = {
    "tenant": "acme",
    "description": "Every key, so that each must go on opening",
    "snssai": {"sst": 2, "sd": "00a1b2"},
    "connectivity": "hub",
    "hub": "a",
    "bandwidth": {"guaranteed": "1G", "max": "2G"},
    "dscp": 46,
    "mtu": 1400,
    "security": {"kem": "ML-KEM-768", "ecdh": "P-384", "rekey": "30m", "rekey_bytes": "1TB", "expire": "2h"},
    "endpoints": {
        "host": {"node": "a", "port": "host0", "type": "internal", "ip": "10.0.0.1/24"},
        "any": {"node": "b", "port": "auto", "port_security": False},
        "tagged": {"node": "b", "port": "trunk0", "vlan": 7, "ip": "10.0.0.2/24", "allow": ["10.9.0.0/16"]},
    },
    "clients": {
        "gateway": "a",
        "public_address": "edge.example.net",
        "pool": "10.0.0.128/25",
        "subnet": "10.0.0.0/24",
        "members": {
            "laptop": {},
            "stolen": {},
            "vm": {
                "ip": "10.0.0.9",
                "node": "host",
                "port": "vf0",
                "address": "192.0.2.101",
                "mac": "02:00:00:00:01:01",
            },
        },
    },
    "gateways": {
        "static": _GATEWAY
        | {"ip": "10.0.0.253/24", "peer": "203.0.113.1", "remote_subnets": ["172.16.1.0/24"]}
        | {"ppk_file": "full.ppk", "ppk_id": "ppk.example.net", "local_id": "us.example.net", "peer_id": "203.0.113.1"},
        "rotated": _GATEWAY
        | {"ip": "10.0.0.254/24", "peer": "203.0.113.2", "remote_subnets": ["172.16.2.0/24"]}
        | {"ppk_rotation": {"fingerprint": "0" * 96, "port": 7480, "every": "15m"}, "local_subnets": ["10.0.0.0/24"]},
        "certified": {"node": "a", "method": "ppk", "ppk_file": "certified.ppk", "certificates": _CERTIFICATES}
        | {"ip": "10.0.0.252/24", "peer": "203.0.113.3", "remote_subnets": ["172.16.3.0/24"]},
    },
}
ADDRESSED = {
    "tenant": "acme",
    "subnet": ["10.2.0.0/24", "fd00:2::/64"],
    "dhcp": {"router": "10.2.0.254", "dns": ["10.2.0.53"]},
    "endpoints": {
        "given": {"node": "a", "port": "auto", "ip": "auto"},
        "moving": {"node": "b", "port": "vm0", "ip": "10.2.0.9", "move_to": {"node": "a", "port": "vm1"}},
        "libvirt": {"node": "b", "port": "iface-id:vm-2"},
        "removed": {"node": "a", "port": "pf0vf9", "ip": "auto"},
    },
}


def attach_containers(fabric):
    """A pod with a veth and a container with a VF, on the node a."""
    operator = fabric.api.post("/tokens", json={"name": "operator", "role": "kubernetes"}).json()["token"]
    cluster = fabric.client(operator)
    cluster.put("/kubernetes/c0ffee", json={"namespace_slices": {"web": "red"}}).raise_for_status()
    open_slice = {"subnet": "10.3.0.0/24", "attach": {"nodes": "all"}}
    cluster.put("/kubernetes/c0ffee/namespaces/web/slices/red", json=open_slice).raise_for_status()
    shared = open_slice | {"attach": {"nodes": ["a"], "namespaces": ["web"]}}
    fabric.api.put("/slices/shared", json=shared).raise_for_status()
    with tempfile.TemporaryDirectory() as directory:
        runtime = Runtime(fabric, "a", Path(directory))
        runtime.define("pods", runtime.plugin())
        runtime.tool("add", "pods", runtime.new_container(), CNI_ARGS="K8S_POD_NAMESPACE=web;K8S_POD_NAME=shop")
        runtime.define("vfs", runtime.plugin(slice="shared", deviceID=runtime.add_vf()))
        runtime.tool("add", "vfs", runtime.new_container())


def revoke_one_node_and_leave_another_behind(fabric):
    """Revokes the key of the node `stolen`, and changes the CA while the node `host` is away."""
    fabric.api.put("/slices/lost", json={"endpoints": {"x": {"node": "stolen", "port": "x0"}}}).raise_for_status()
    fabric.lab.stop("stolen", "controller", kill=True)
    fabric.cli("node", "remove", "stolen")
    fabric.lab.stop("host", "controller", kill=True)
    fabric.cli("node", "cordon", "host", "--reason", "a new card")
    root_file = fabric.system.directory_of("@server") / "state/server/new-root.pem"
    fabric.cli("ca", "rotate", "--root-file", root_file, "--wait")


def main(sample):
    sample.mkdir()
    fabric_keys = {
        "defaults": {"security": {"expire": "12h"}},
        "ports": {"channel": 7500},
        "tenants": {"acme": {"ports": {"a": ["pf0vf9"]}, "limits": LIMITS, "minimum": MINIMUM}},
        "identities": {"signatures": ["ML-DSA-87", "ML-DSA-65"], "additional": ["Falcon-512", "none"]},
        "switches": ["tor"],
        "links": [{"between": [node, "tor"], "capacity": "10G", "mtu": 9000} for node in ("a", "b", "host", "stolen")],
    }
    topology = two_nodes({"red": pair(0), "full": EVERY_KEY, "gone": pair(3)}, **fabric_keys)
    topology["nodes"]["host"] = {"address": "198.51.100.1", "uplink": "p0", "offload": "steer", "chassis": "host-1"}
    topology["nodes"]["stolen"] = {"address": "192.0.2.4"}
    topology["slices"]["switched"], topology["ovn"] = {"ovn": {"switch": "blue"}}, REMOTES
    with Fabric.up(topology | {"slices": {"switched": topology["slices"]["switched"]}}) as fabric:
        fabric.write("PUT", "/topology", topology, wait=0)

        def is_up(client):
            return fabric.lab.sync_with_intent()["slices"][0]["clients"][client]["state"] == "up"

        eventually(lambda: is_up("laptop") and is_up("stolen"), fabric.logs)
        fabric.api.post("/slices/full/clients/invited/token").raise_for_status()
        token = fabric.api.post("/tokens", json={"name": "acme-ci", "role": "tenant", "tenant": "acme"}).json()["token"]
        fabric.client(token).put("/slices/own", json={"endpoints": {}, "dscp": 8}).raise_for_status()
        fabric.client(token).post("/login-codes").raise_for_status()
        fabric.write("DELETE", "/slices/gone")
        fabric.api.put("/slices/with-subnet", json=ADDRESSED).raise_for_status()
        fabric.client(token).delete("/slices/with-subnet/endpoints/removed").raise_for_status()
        fabric.system.stop("@server", "follower")
        fabric.api.delete("/slices/full/clients/stolen").raise_for_status()
        fabric.api.put("/slices/lingering", json={"endpoints": {"x": {"node": "b", "port": "x0"}}}).raise_for_status()
        attach_containers(fabric)
        fabric.api.post("/slices/red/rekey").raise_for_status()
        revoke_one_node_and_leave_another_behind(fabric)
        fabric.until(lambda now: sum(node["applied_revision"] == now["revision"] for node in now["nodes"]) == 2)
        eventually((fabric.system.directory_of("a") / "state/node/seen.json").exists)
        fabric.lab.stop("b", "controller", kill=False)  # so that the deletion stays unconfirmed
        fabric.api.delete("/slices/lingering").raise_for_status()
        fabric.cli("backup", sample / "backup.json")
        expected = {path: fabric.api.get(f"/{path}").json() for path in ("topology", "tokens", "audit")}
        expected["vnis"] = {each["name"]: each["vni"] for each in fabric.status()["slices"]}
        (sample / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        for place, part in [("@server", "server"), ("a", "node"), ("full+laptop", "client")]:
            shutil.copytree(
                fabric.system.directory_of(place) / "state" / part,
                sample / part,
                ignore=shutil.ignore_patterns("*lock*", "*-shm", "psk"),
            )
    # A lab's VFs have no MAC address that a controller could replace.
    replaced = ReplacedMac(own="02:00:00:00:03:01", given="0a:00:00:00:03:01")
    StateDirectory(sample / "node").save(ReplacedMacs(by_vf={"pf1vf3": replaced}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
