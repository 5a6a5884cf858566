"""Stores a sample of today's formats, from a real lab: make_sample.py DIRECTORY.

Run it when a format number grows, and never over an earlier sample. Its keys protect nothing.
"""

import json
import shutil
import sys
from pathlib import Path

from support.fabric import Fabric, pair, two_nodes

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
}


def main(sample):
    sample.mkdir()
    fabric_keys = {
        "defaults": {"security": {"expire": "12h"}},
        "ports": {"channel": 7500},
        "tenants": {"acme": {"ports": {"a": ["pf0vf9"]}}},
        "links": [{"between": ["a", "b"], "capacity": "10G", "mtu": 9000}],
    }
    with Fabric.up(two_nodes({"red": pair(0), "full": EVERY_KEY, "gone": pair(3)}, **fabric_keys)) as fabric:
        fabric.api.post("/tokens", json={"name": "acme-ci", "role": "tenant", "tenant": "acme"}).raise_for_status()
        fabric.write("DELETE", "/slices/gone")
        fabric.cli("backup", sample / "backup.json")
        expected = {path: fabric.api.get(f"/{path}").json() for path in ("topology", "tokens", "audit")}
        expected["vnis"] = {each["name"]: each["vni"] for each in fabric.status()["slices"]}
        (sample / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        for place, part in [("@server", "server"), ("a", "node")]:
            shutil.copytree(
                fabric.system.home(place) / "state" / part, sample / part, ignore=shutil.ignore_patterns("*lock*")
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
