"""Edge clients behind real NAT, and guests behind a steering node, in one lab."""

import asyncio
import contextlib
import json
import socket

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import ARP, Dot1Q, Ether
from support import PQSLICE, eventually
from support.fabric import Fabric
from support.high_tags import move_to_tags
from support.traffic import CANARY, Tap, Transfer, frame

from pqslice.common.errors import PqsliceError
from pqslice.common.namespaces import run_in_namespace
from pqslice.common.secret import Secret
from pqslice.controller.edge_client import enrolment
from pqslice.controller.protocol.join_tokens import ClientToken
from pqslice.controller.protocol.server_messages import Enrol
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.lab.wiring import SERVER_ADDRESS
from pqslice.pqc.pki.credentials import PrivateKeys
from pqslice.pqc.pki.identity import Identity
from pqslice.pqc.transport import tls

pytestmark = pytest.mark.system

NAT, PORT, GATEWAY = "@nat.a", 7475, "192.0.2.1"
GUEST = {"node": "host", "port": "pf0vf0", "address": "192.0.2.101", "mac": "02:00:00:00:01:01"}


def served(port, **clients):
    db = {"node": "b", "port": port, "ip": ["10.0.0.2/24", "fd00::2/64"]}
    return {"endpoints": {"db": db}, "clients": {"gateway": "a"} | clients}


TOPOLOGY = {
    "name": "test",
    "identities": {"signatures": ["ML-DSA-44", "ML-DSA-87"], "additional": ["Falcon-512", "none"]},
    "nodes": {
        "a": {"address": GATEWAY, "tunnel_pool": "198.18.1.0/24"},
        "b": {"address": "192.0.2.2"},
        "host": {"address": "198.51.100.1", "uplink": "p0", "offload": "steer"},
    },
    "slices": {
        "red": served("pf0vf0", pool="10.0.0.128/25", members={"laptop": {}}),
        "blue": served("pf0vf1", members={"vm": GUEST | {"ip": "fd00::9"}}),
    },
}


@pytest.fixture(scope="module")
def fabric():
    with Fabric.up(TOPOLOGY) as made:
        yield made


def status_of(fabric, key):
    name, client = key.split("/")
    return fabric.api.get(f"/slices/{name}").json()["status"]["clients"].get(client, {})


def until(fabric, key, condition):
    return eventually(lambda: condition(found := status_of(fabric, key)) and found, lambda: status_of(fabric, key))


def home(fabric, key):
    return fabric.system.directory_of(fabric.lab.place_of(key))


@contextlib.contextmanager
def on_the_path(fabric, rule):
    chain = "add chain inet test path { type filter hook forward priority 0; }"
    fabric.run(NAT, "nft", "-f", "-", stdin=f"add table inet test\n{chain}\nadd rule inet test path {rule}\n")
    try:
        yield lambda: fabric.run(NAT, "nft", "list", "table", "inet", "test")
    finally:
        fabric.run(NAT, "nft", "delete", "table", "inet", "test")


def move(fabric, address):
    """To another address behind the NAT, as between two access points."""
    (old,) = json.loads(fabric.run("red/laptop", "ip", "-json", "-4", "address", "show", "eth0"))[0]["addr_info"]
    (route,) = json.loads(fabric.run(NAT, "ip", "-json", "route", "get", old["local"]))
    fabric.system.ip(NAT, [f"route add {address} dev {route['dev']}"])
    lines = [f"address add {address} dev eth0", f"address delete {old['local']}/32 dev eth0"]
    fabric.system.ip("red+laptop", lines)


def test_tcp_outlasts_a_rekey_a_move_and_loss_behind_nat(fabric):
    before = until(fabric, "red/laptop", lambda now: now["heard_from"].count(":"))
    first = before["heard_from"].partition(":")[0]
    (second,) = {"198.19.0.2", "198.19.0.3"} - {first}
    with (
        Tap(fabric, "@network", None) as underlay,
        on_the_path(fabric, "numgen random mod 100 < 2 counter drop") as lost,
        Transfer(fabric, "red/laptop", "red/db", "10.0.0.2") as transfer,
    ):
        fabric.write("POST", "/slices/red/rekey")
        assert status_of(fabric, "red/laptop")["epoch"] == before["epoch"] + 1 and transfer.goes_on()
        fabric.system.ip(NAT, [f"address delete {first}/32 dev eth0"])  # of which the client hears nothing
        remapped = until(fabric, "red/laptop", lambda now: now["heard_from"].startswith(second))["heard_from"]
        assert transfer.goes_on()
        move(fabric, "192.168.7.7")
        until(fabric, "red/laptop", lambda now: ":" in now["heard_from"] != remapped and now["state"] == "up")
        assert transfer.goes_on() and "packets 0 " not in lost()
        assert not underlay.heard(CANARY) and underlay.heard(socket.inet_aton(second))


def test_a_replayed_or_forged_packet_does_not_move_a_client(fabric):
    before = status_of(fabric, "red/laptop")
    with Tap(fabric, "a", "p0") as uplink, fabric.socket("b", socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        assert fabric.pings("red/laptop", "10.0.0.2")
        genuine = next(
            bytes(each[UDP].payload) for each in map(Ether, uplink.frames) if UDP in each and each.dport == PORT
        )
        for packet in (genuine, genuine[:4] + b"\x00\xff\xff\xff" + genuine[8:]):
            stranger.sendto(packet, (GATEWAY, PORT))
        after = until(fabric, "red/laptop", lambda now: {"replayed", "auth_failed"} <= now["drops"].keys())
    assert after["heard_from"] == before["heard_from"]


def test_a_path_that_narrows_without_a_word_is_found_and_tcp_goes_on(fabric):
    with (
        Transfer(fabric, "red/laptop", "red/db", "10.0.0.2") as transfer,
        on_the_path(fabric, "meta l4proto udp meta length > 1100 drop"),
    ):
        # 1100 less IP, UDP, ESP, VXLAN and Ethernet
        until(fabric, "red/laptop", lambda now: now.get("path_mtu") == 1100 - 20 - 8 - 34 - 16 - 14)
        assert transfer.goes_on() and fabric.pings("red/laptop", "10.0.0.2", "-Mdo", "-s980")
        assert not fabric.pings("red/laptop", "10.0.0.2", "-Mdo", "-s981")


def test_a_client_reaches_no_other_slice_and_only_as_itself(fabric):
    own = status_of(fabric, "red/laptop")

    def packet(text, mac=own["mac"], ip="10.0.0.128"):
        return Ether(src=mac, dst="ff:ff:ff:ff:ff:ff") / IP(src=ip, dst="10.0.0.2") / UDP() / text

    with Tap(fabric, "red/laptop", "pqs0") as laptop, Tap(fabric, "red/db") as red, Tap(fabric, "blue/db") as blue:
        for tag in range(1, 9):  # the gateway's numbers for its tunnels
            laptop.send(Ether(src=own["mac"], dst="ff:ff:ff:ff:ff:ff") / Dot1Q(vlan=tag) / packet("forged")[IP])
        for each in (packet("forged", ip="10.0.0.7"), packet("forged", mac="02:00:00:00:00:07"), packet("honest")):
            laptop.send(each)
        eventually(lambda: red.heard(b"honest"))
        assert fabric.pings("blue/vm", "fd00::2")
        assert not red.heard(b"forged") and not blue.heard(b"forged") and not blue.heard(b"honest")


def test_its_identity_opens_nothing_else(fabric):
    identity = Identity.load(home(fabric, "red/laptop") / "state/client/identity.pem")
    keys, endpoint = PrivateKeys.from_pem(Secret(identity.file.read_bytes())), tls.TlsContext([identity.root], identity)
    other = ClientToken.decode(Secret((home(fabric, "blue/vm") / "token").read_bytes()), "")

    async def call(host, port, role):
        with contextlib.closing(await endpoint.connect(host, port, role)) as channel:
            await channel.receive(1 << 20)

    async def ask(token):
        await enrolment.request_certificate(
            GATEWAY, PORT, other.fingerprint, Enrol(client=other.client, token=token, request=keys.request()), keys
        )

    for attempt, refusal in [
        (lambda: call(GATEWAY, 7472, "node"), "closed"),
        (lambda: call(str(SERVER_ADDRESS), 7471, "server"), "closed"),
        (lambda: ask(""), "was revoked, or another has enrolled"),
        (lambda: ask(other.credential), "has been used"),
    ]:
        with pytest.raises((PqsliceError, ConnectionResetError), match=f"{refusal}|reset"):
            run_in_namespace(fabric.system.namespace("b"), lambda: asyncio.run(attempt()))  # noqa: B023
    assert "is the client" in fabric.system.log_file("a", "controller").read_text()
    assert fabric.client(other.credential).get("/status").status_code == 401


def test_a_guest_reaches_its_slice_and_its_plaintext_goes_nowhere(fabric):
    mac, address = GUEST["mac"], GUEST["address"]
    to_all, to_gateway = Ether(src=mac, dst="ff:ff:ff:ff:ff:ff"), IP(src=address, dst=GATEWAY)
    stopped = [
        frame(b"", source=mac),
        to_all / to_gateway / ICMP() / CANARY,
        to_all / to_gateway / UDP(dport=14789) / CANARY,
        to_all / to_gateway / TCP(dport=7472) / CANARY,
        to_all / IP(src=address, dst="192.0.2.2") / UDP(dport=14500) / CANARY,
        to_all / IP(src="192.0.2.2", dst=GATEWAY) / UDP(dport=14500) / CANARY,
        to_all / IP(src=address, dst=GATEWAY, proto=50, frag=1) / CANARY,
        to_all / Dot1Q(vlan=5) / to_gateway / UDP(dport=14500) / CANARY,
        to_all / ARP(hwsrc=mac, psrc=GATEWAY, pdst="192.0.2.2") / CANARY,
        Ether(src="02:00:00:00:00:07", dst="ff:ff:ff:ff:ff:ff") / to_gateway / UDP(dport=14500) / CANARY,
    ]
    with Tap(fabric, "@network", None) as underlay, Tap(fabric, "blue/vm") as guest:
        with Transfer(fabric, "blue/vm", "blue/db", "fd00::2") as transfer:
            fabric.write("POST", "/slices/blue/rekey")
            assert transfer.goes_on()
        for packet in [*stopped, to_all / to_gateway / UDP(dport=14500) / b"passes"]:
            guest.send(packet)
        eventually(lambda: underlay.heard(b"passes"))
        assert not underlay.heard(CANARY)
        assert not fabric.pings("b", address, "-p", CANARY.hex()) and not guest.heard(CANARY)
    eventually(lambda: fabric.api.get("/slices/blue").json()["status"]["drops"]["not_encrypted"] >= len(stopped))
    host = fabric.system.directory_of("host")
    assert asyncio.run(EngineControl(host).request("dump"))["tunnels"] == []
    assert "security" not in (host / "state/node/intent.json").read_text()


@contextlib.contextmanager
def watching_the_lan(fabric):
    """Fails if the canary leaves the laptop in clear. Gives a function that sends it in each way that a program can."""

    def send(address="10.0.0.2"):
        for device in (b"", b"eth0"):
            with fabric.socket("red/laptop", socket.AF_INET, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
                sender.sendto(CANARY, (address, 9))

    with Tap(fabric, NAT, None) as lan:
        yield send
        assert not lan.heard(CANARY)
        send(GATEWAY)  # the control
        eventually(lambda: lan.heard(CANARY))


@contextlib.contextmanager
def lan_route_to_the_slice(fabric):
    """As a DHCP server can push. The router also answers for the slice's addresses."""
    (route,) = json.loads(fabric.run("red/laptop", "ip", "-json", "route", "get", GATEWAY))
    neighbour = "10.0.0.2 lladdr ff:ff:ff:ff:ff:ff dev eth0"
    fabric.system.ip("red+laptop", [f"route add 10.0.0.0/25 via {route['gateway']} dev eth0 onlink"])
    fabric.system.ip("red+laptop", [f"neighbour replace {neighbour}"])
    try:
        yield
    finally:
        fabric.system.ip("red+laptop", ["route delete 10.0.0.0/25", f"neighbour delete {neighbour}"])


def test_no_route_of_the_lan_draws_the_slices_traffic(fabric):
    with watching_the_lan(fabric) as send, lan_route_to_the_slice(fabric), Tap(fabric, "red/db") as db:
        send()
        assert fabric.pings("red/laptop", "10.0.0.2") and db.heard(CANARY)
        with fabric.paused("red+laptop", "client"):
            fabric.run("red/laptop", "nft", "flush", "ruleset")
            fabric.system.ip("red+laptop", ["rule add priority 5 lookup main"])  # as a VPN may
            send()
            fabric.system.ip("red+laptop", ["rule delete priority 5"])


def test_from_a_boot_until_connect_nothing_for_the_slice_leaves(fabric):
    fabric.lab.stop("red/laptop", None, kill=True)
    boot = (
        "ip link delete pqs0; tc qdisc delete dev eth0 clsact; ip rule delete priority 72; ip rule delete priority 73"
    )
    fabric.run("red/laptop", "sh", "-c", boot, check=False)
    fabric.run("red/laptop", PQSLICE, "guard")
    try:
        with watching_the_lan(fabric) as send:
            send()
            with lan_route_to_the_slice(fabric):
                send()
    finally:
        fabric.lab.start("red/laptop", None)
    eventually(lambda: fabric.pings("red/laptop", "10.0.0.2"))
    until(fabric, "red/laptop", lambda now: now["state"] == "up")


def test_a_roaming_client_works_on_a_further_trunk(fabric):
    move_to_tags(fabric, "a", {"red/laptop": 3 * 4094 + 1})
    assert "pqs-roam3" in fabric.run("a", "ovs-vsctl", "list-ports", "pqs-br")
    eventually(lambda: fabric.pings("red/laptop", "10.0.0.2"))


def test_traffic_outlasts_the_gateways_controller_and_a_client_comes_back_under_a_new_ca(fabric):
    old_root = Identity.load(file := home(fabric, "red/laptop") / "state/client/identity.pem").root
    with Transfer(fabric, "red/laptop", "red/db", "10.0.0.2") as transfer:
        fabric.lab.stop("a", "controller", kill=True)
        assert transfer.goes_on()
        fabric.lab.start("a", "controller")
        fabric.lab.stop("red/laptop", None, kill=True)
        assert "dev pqs0" in fabric.run("red/laptop", "ip", "route", "get", "10.0.0.2"), "so nothing leaves in clear"
        fabric.cli("ca", "rotate", "--root-file", fabric.system.directory_of("@server") / "new-root.pem", "--wait")
        assert status_of(fabric, "red/laptop")["state"] == "waiting" and fabric.until_healthy()
        fabric.lab.start("red/laptop", None)
        for key in ("red/laptop", "blue/vm"):
            until(fabric, key, lambda now: now["state"] == "up")
        assert transfer.goes_on() and Identity.load(file).root != old_root


def test_a_revoked_client_is_cut_off_and_says_so(fabric):
    spi = status_of(fabric, "red/laptop")["spis"][0]
    fabric.cli("client", "revoke", "red/laptop", "--wait")
    assert not fabric.pings("red/laptop", "10.0.0.2")
    assert str(int(spi, 16)) not in str(asyncio.run(EngineControl(fabric.system.directory_of("a")).request("dump")))
    eventually(lambda: not fabric.system.pid("red+laptop", "client"))
    assert "this client was revoked" in fabric.system.log_file("red+laptop", "client").read_text()
    assert fabric.run("red/laptop", PQSLICE, "disconnect") == "Disconnected.\n"
    assert "nothing to block" in fabric.run("red/laptop", PQSLICE, "guard")
    left = fabric.run("red/laptop", "sh", "-c", "ip link; ip rule; ip -6 rule; tc qdisc")
    assert not any(word in left for word in ("pqs0", "10.0.0.0", "prohibit", "clsact"))
