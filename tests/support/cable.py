"""What a tenant may send, and a plain Linux bridge to compare a slice with. For the host's tests and the VM's."""

import contextlib
import fcntl
import random
import socket
import struct
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from pqslice.common.namespaces import run_in_namespace
from pqslice.lab.lab import Lab
from support import PATIENCE, eventually
from support.fabric import unique_name

ONE, TWO = bytes.fromhex("020000000001"), bytes.fromhex("020000000002")
ADDRESSES = {4: ("10.0.0.1", "10.0.0.2"), 6: ("fd00::1", "fd00::2")}
FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
TCP, UDP, SCTP = 6, 17, 132
GSO_TCP, GSO_FRAGMENTS, GSO_UDP, GSO_ECN = {4: 1, 6: 4}, 3, 5, 0x80
UDP_SEGMENT, SOL_PACKET, PACKET_AUXDATA, PACKET_VNET_HDR, SO_SNDBUFFORCE, SO_RCVBUFFORCE = 103, 263, 8, 15, 32, 33
TUNSETIFF, TAP_WITH_VIRTIO_HEADER = 0x400454CA, 0x5002
UNTAGGED = [b""]
OWN_TAGS = [b"", b"", b"\x81\x00\xa0\x05", b"\x88\xa8\x00\x05\x81\x00\x00\x06"]
SENDER_SETTINGS = ("tx on tso on", "tso off tx-udp-segmentation off", "tx off", "tx on tso on tx-udp-segmentation on")


def ones_sum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data[: len(data) // 2 * 2])) + (len(data) % 2 and data[-1] << 8)
    return total % 0xFFFF or 0xFFFF


def virtio_header(checksum=None, kind=0, size=0):
    return struct.pack("=BBHHHH", checksum is not None, kind, 0, size, *(checksum or (0, 0)))


def ip_packet(version, protocol, length, options=b"", tos=0):
    """The headers, and the pseudo-header's sum. IPv6 options are a kind of header and its content."""
    addresses = b"".join(socket.inet_pton(FAMILIES[version], each) for each in ADDRESSES[version])
    pseudo_header = ones_sum(addresses + struct.pack("!HH", protocol, length))
    if version == 6:
        first, options = (options[0], bytes([protocol]) + options[1:]) if options else (protocol, b"")
        fixed = struct.pack("!HIHBB", 0x86DD, 6 << 28 | tos << 20, length + len(options), first, 64)
        return fixed + addresses + options, pseudo_header
    size = 20 + len(options)
    start = struct.pack("!BBHHHBB", 0x40 | size // 4, tos, size + length, 7, 0, 64, protocol)
    checksum = struct.pack("!H", 0xFFFF - ones_sum(start + addresses + options))
    return b"\x08\x00" + start + checksum + addresses + options, pseudo_header


class Sender:
    """Seeded frames, each with the virtio header that a guest would give it. Each flow's number starts its payloads."""

    def __init__(self, seed, mtu, tags):
        self._dice, self._mtu, self._tags = random.Random(seed), mtu, tags

    def frame(self, flow):
        dice = self._dice
        tags = dice.choice(self._tags)
        ethernet = dice.choice([TWO] * 6 + [b"\xff" * 6, b"\x01\x00\x5e\x01\x02\x03", b"\x02" * 6]) + ONE + tags
        room = self._mtu - len(tags) + 4 * tags.startswith(b"\x81")  # as a packet socket allows
        if dice.random() < 0.1:
            return virtio_header() + ethernet + b"\x88\xb7" + dice.randbytes(dice.choice([46, room, room // 2]))
        version, protocol = dice.choice([4, 6]), dice.choice([TCP, TCP, UDP])
        kinds = [b"\x01" * 4] if version == 4 else [bytes([kind, 0, 1, 4, 0, 0, 0, 0]) for kind in (0, 60)]
        options, tos = dice.choice([b""] * 4 + kinds), dice.choice([0, 0, 2, 0xB9])
        has_cwr = protocol == TCP and dice.random() < 0.2
        transport = self._tcp(flow, has_cwr) if protocol == TCP else struct.pack("!HHHH", flow, 9, 0, 0)
        full = room - {4: 20, 6: 40}[version] - len(options) - len(transport)
        size = dice.choice([full, full, dice.randint(8, full), dice.randint(8, 200)])
        count = dice.choice([1, 1, 2, dice.randint(2, min(60, 64000 // size))])
        payload = dice.randbytes(size * count - dice.choice([0, dice.randrange(size - 1)]))
        kind = 0 if count == 1 else GSO_UDP if protocol == UDP else GSO_TCP[version] | GSO_ECN * has_cwr
        if kind == GSO_UDP and version == 4 and dice.random() < 0.3:
            kind, size = GSO_FRAGMENTS, (size + 8) // 8 * 8
        body = bytearray(transport + payload)
        if protocol == UDP:
            body[4:6] = struct.pack("!H", len(body))
        headers, pseudo_header = ip_packet(version, protocol, len(body), options, tos)
        at = 16 if protocol == TCP else 6
        body[at : at + 2] = struct.pack("!H", pseudo_header)
        if not kind and dice.random() < 0.4:  # finished by the sender, rightly or not
            body[at : at + 2] = struct.pack("!H", dice.choice([0xFFFF - ones_sum(body), 0, 0x1234]))
            return virtio_header() + ethernet + headers + body
        return virtio_header((len(ethernet + headers), at), kind, size * bool(kind)) + ethernet + headers + body

    def _tcp(self, flow, has_cwr):
        dice = self._dice
        options = dice.choice([b"", *[b"\1\1\x08\x0a" + bytes(8)] * 3, b"\1" * 40])
        flags = 0x10 | dice.choice([0, 0x08, 0x09]) | 0x80 * has_cwr
        fields = flow, 9, dice.choice([5, 2**32 - 100]), 1, (5 + len(options) // 4) << 4, flags, 512, 0, 0
        return struct.pack("!HHIIBBHHH", *fields) + options


class Bridge:
    """Two tenants on a Linux bridge. It can stand where a test takes a fabric."""

    def __init__(self, system):
        self._system = system

    @classmethod
    @contextlib.contextmanager
    def up(cls, mtu):
        lab = Lab(unique_name())
        system = lab.system
        try:
            for place in ("bridge", "one", "two"):
                system.add_place(place, ipv6__conf__default__disable_ipv6=1)
            system.run("bridge", "sh", "-c", "echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-*", check=False)
            system.ip("bridge", ["link add br0 up type bridge forward_delay 0 mcast_snooping 0"])
            for place in ("one", "two"):
                peer = f"peer name eth0 mtu {mtu} netns {system.namespace(place)}"
                system.ip("bridge", [f"link add {place} mtu {mtu} master br0 up type veth {peer}"])
                system.ip(place, ["link set eth0 up"])
            eventually(lambda: system.run("bridge", "bridge", "link").count("forwarding") == 2)
            yield cls(system)
        finally:
            lab.down()

    def run(self, target, *command, **options):
        return self._system.run(target, *command, **options)

    def socket(self, target, *kind):
        return run_in_namespace(self._system.namespace(target), lambda: socket.socket(*kind))


@contextlib.contextmanager
def guest_socket(network, target, device="eth0"):
    """Sends frames with a virtio header before them. A device named `tap...` is written to as QEMU does."""
    if device.startswith("tap"):
        with network.inside(target, lambda: Path("/dev/net/tun").open("r+b", buffering=0)) as tap:
            fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", device.encode(), TAP_WITH_VIRTIO_HEADER))
            yield SimpleNamespace(send=tap.write)
        return
    with network.socket(target, socket.AF_PACKET, socket.SOCK_RAW, 0) as made:
        made.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
        made.bind((device, 0))
        yield made


class Finished:
    """What a tenant gets, as a device without offloads would put it on a wire. Its own stack hears none of it."""

    def __init__(self, network, target, device="eth0"):
        self._network, self._target, self._device = network, target, device

    def __enter__(self):
        script = """ip link add plain mtu 9000 up type veth peer name seen mtu 9000; ip link set seen up
            ethtool -K plain tx off; tc qdisc add dev $0 clsact; tc qdisc add dev seen clsact
            tc filter add dev seen ingress bpf da bytecode '1,6 0 0 2'
            tc filter add dev $0 ingress bpf bytecode '1,6 0 0 4294967295' action mirred egress redirect dev plain"""
        self._network.run(self._target, "sh", "-ec", script, self._device)
        self._socket = self._network.socket(self._target, socket.AF_PACKET, socket.SOCK_RAW, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        self._socket.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)
        self._socket.bind(("seen", 3))
        self._socket.settimeout(PATIENCE)
        return self

    def __exit__(self, *_):
        self._socket.close()
        self._network.run(
            self._target, "sh", "-ec", "tc qdisc delete dev $0 clsact; ip link delete plain", self._device
        )

    def next(self):
        while True:
            raw, ((_, _, auxiliary),), *_ = self._socket.recvmsg(1 << 16, 64)
            status, tci, tpid = struct.unpack("=I12xHH", auxiliary)
            is_icmp6 = raw[12:14] == b"\x86\xdd" and raw[20] == 58
            is_own_chatter = raw[:2] == b"\x33\x33" or raw[12:14] == b"\x08\x06" or is_icmp6
            if raw[6:12] == ONE and not is_own_chatter:
                return raw[:12] + struct.pack("!HH", tpid, tci) * bool(status & 0x10) + raw[12:]


def received(network, near, far, sender, count, expected=None, has_upcalls=False):
    """By flow, the frames that arrive. Each end is a target and its device.

    A Linux bridge keeps all frames in order, so there a marker ends each flow. In a slice a broadcast may be overtaken.

    On the kernel's datapath, the first frames of a kind wait for `ovs-vswitchd`, and later ones pass them as soon as it
    has installed their flow. So with `has_upcalls`, each flow is sent twice, and its order counts only the second time.
    """

    def exchange(sent, wanted):
        guest.send(sent)
        frames = []
        with contextlib.suppress(TimeoutError):
            frames.extend(receiver.next() for _ in wanted)
        return frames

    arrived = defaultdict(list)
    marker = TWO + ONE + b"\x88\xb6" + bytes(46)
    with guest_socket(network, *near) as guest, Finished(network, *far) as receiver:
        for flow in range(count):
            if flow % (count // len(SENDER_SETTINGS)) == 0 and not near[1].startswith("tap"):
                settings = SENDER_SETTINGS[flow * len(SENDER_SETTINGS) // count]
                network.run(near[0], "ethtool", "-K", near[1], *settings.split())
            sent = sender.frame(1000 + flow)
            if expected is None:
                guest.send(sent)
                guest.send(virtio_header() + marker)
                arrived[flow] = list(iter(receiver.next, marker))
                continue
            wanted = expected[flow]
            if has_upcalls:
                assert sorted(exchange(sent, wanted)) == sorted(wanted), f"flow {1000 + flow} lost or changed frames"
            arrived[flow] = exchange(sent, wanted)
            order = [wanted.index(frame) if frame in wanted else "other" for frame in arrived[flow]]
            assert arrived[flow] == wanted, f"flow {1000 + flow}, of {len(wanted)} frames, arrived as {order}"
    return arrived


def compare_with_a_bridge(fabric, name, seed, tags, count=400, ends=None, has_upcalls=False):
    mtu = fabric.api.get(f"/slices/{name}").json()["status"]["mtu"]
    with Bridge.up(mtu) as bridge:
        expected = received(bridge, ("one", "eth0"), ("two", "eth0"), Sender(seed, mtu, tags), count)
    again = Sender(seed, mtu, tags)
    lost = [sent[:100].hex() for flow in range(count) if (sent := again.frame(1000 + flow)) and not expected[flow]]
    assert not lost and sum(map(len, expected.values())) > 3 * count, lost
    near, far = ends or [(f"{name}/{end}", "eth0") for end in ("one", "two")]
    assert received(fabric, near, far, Sender(seed, mtu, tags), count, expected, has_upcalls) == expected


def transfer(fabric, client, server, address, size, protocol=0, write=1 << 16):
    family, content = FAMILIES[6 if ":" in address else 4], random.Random(size).randbytes(size)
    with (
        fabric.socket(server, family, socket.SOCK_STREAM, protocol) as listener,
        fabric.socket(client, family, socket.SOCK_STREAM, protocol) as near,
        ThreadPoolExecutor() as pool,
    ):
        listener.bind((address, 0))
        listener.listen()
        near.settimeout(PATIENCE)
        near.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, size)  # so that a stall fails once, in the reader
        near.connect(listener.getsockname())
        with listener.accept()[0] as far:
            far.settimeout(PATIENCE)
            arrived = pool.submit(far.makefile("rb").read, size)
            for start in range(0, size, write):
                near.sendall(content[start : start + write])
            assert arrived.result() == content, "it arrived changed"


def counted(fabric, target, *counters):
    return sum(map(int, fabric.run(target, "nstat", "-asz", *counters).split()[2::3]))


def batch_of_datagrams(fabric, name, version, size):
    """The lengths in which ten, sent with `UDP_SEGMENT`, arrive."""
    address, family = ADDRESSES[version][1], FAMILIES[version]
    assert fabric.pings(f"{name}/one", address)
    with (
        fabric.socket(f"{name}/two", family, socket.SOCK_DGRAM) as receiver,
        fabric.socket(f"{name}/one", family, socket.SOCK_DGRAM) as sender,
    ):
        receiver.bind((address, 0))
        receiver.settimeout(PATIENCE)
        segmented = [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("=H", size))]
        sender.sendmsg([bytes(10 * size)], segmented, 0, receiver.getsockname())
        # No marker ends the batch, because it could overtake datagrams that wait for OVS to cache their flow.
        lengths = []
        while sum(lengths) < 10 * size:
            lengths.append(len(receiver.recv(1 << 16)))
        return lengths


@contextlib.contextmanager
def own_tunnel(fabric, name, version, kind):
    """Yields the far tenant's addresses inside it."""
    near, far = ADDRESSES[version]
    for number, (end, local, remote) in enumerate([("one", near, far), ("two", far, near)], 1):
        lines = f"""link add inner up type {kind} local {local} remote {remote} dev eth0
            address add 10.9.0.{number}/24 dev inner"""
        lines += f"\naddress add fd09::{number}/64 dev inner nodad"
        fabric.run(f"{name}/{end}", "ip", "-batch", "-", stdin=lines)
    try:
        yield "10.9.0.2", "fd09::2"
    finally:
        for end in ("one", "two"):
            fabric.run(f"{name}/{end}", "ip", "link", "delete", "inner")


@contextlib.contextmanager
def left_at(fabric, name, mtu):
    """Both tenants, whatever the slice's MTU is."""
    own = fabric.api.get(f"/slices/{name}").json()["status"]["mtu"]
    ends = [f"{name}/one", f"{name}/two"]
    for end in ends:
        fabric.run(end, "ip", "link", "set", "eth0", "mtu", str(mtu))
    try:
        yield
    finally:
        for end in ends:
            fabric.run(end, "sh", "-c", f"ip link set eth0 mtu {own}; ip route flush cache; ip -6 route flush cache")


def check_a_guest_whose_mtu_is_too_large(fabric, name, guest_mtu):
    mtu = fabric.api.get(f"/slices/{name}").json()["status"]["mtu"]
    with left_at(fabric, name, guest_mtu):
        for version, (_, address) in ADDRESSES.items():
            transfer(fabric, f"{name}/one", f"{name}/two", address, guest_mtu - 60)
            transfer(fabric, f"{name}/one", f"{name}/two", address, 1 << 20)
            assert "mtu" not in fabric.run(f"{name}/one", "ip", "route", "get", address), "TCP needed no ICMP"
            assert not fabric.pings(f"{name}/one", address, f"-s{mtu - {4: 27, 6: 47}[version]}")
            assert f"mtu {mtu} " in fabric.run(f"{name}/one", "ip", "route", "get", address)
            eventually(lambda address=address: fabric.pings(f"{name}/one", address, f"-s{2 * guest_mtu}"))

    def is_counted(status):
        (entry,) = (each for each in status["slices"] if each["name"] == name)
        warned = [each["message"] for each in status["warnings"] if each["code"] == "packets_too_big"]
        sender = entry["endpoints"]["one"]
        is_named = any(message.startswith(f"{name}/one on") for message in warned)
        # The counters travel apart from the warning, and may come later.
        has_counts = sender.get("too_big", 0) >= 2 and sender.get("mss_clamped", 0) >= 4
        return is_named and has_counts and entry["drops"]["too_big"] >= 2

    fabric.until(is_counted)
