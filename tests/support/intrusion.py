"""A tenant's attempts on its own node, and the faults that used to let them through."""

import contextlib
import os
import signal
import socket
import time

from support import eventually
from support.traffic import CANARY, Tap, repeating

PORT = 9999


class Intruder:
    """Sends UDP from a tenant's interface to a socket on the node: to the node's address, and as a broadcast."""

    def __init__(self, fabric, place, node, port, address, label=b""):
        self._address, self._payload = address, CANARY + label
        self._listener = fabric.socket(node, socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(("", PORT))
        self._sender = fabric.socket(place, socket.AF_PACKET, socket.SOCK_RAW)
        self._mac = fabric.run(node, "cat", f"/sys/class/net/{port}/address").strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.close()
        self._sender.close()

    def knock(self):
        for mac, address in [(self._mac, self._address), ("ff:ff:ff:ff:ff:ff", "255.255.255.255")]:
            with contextlib.suppress(OSError):  # its link is down
                self._sender.sendto(datagram(mac, "192.0.2.200", address, self._payload), ("eth0", 0))

    def got_in(self):
        """Since the last call. A veth delivers before the send returns."""
        self.knock()
        heard = []
        with contextlib.suppress(BlockingIOError):
            while True:
                heard.append(self._listener.recv(99))
        return self._payload in heard

    def knocking(self):
        return repeating(self.knock)

    def send_from_inside(self):
        """Past every filter."""
        self._listener.sendto(self._payload, ("127.0.0.1", PORT))


def datagram(mac, source, destination, payload=CANARY, own_mac="02:00:00:00:00:01"):
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    header = bytes.fromhex(f"4500{28 + len(payload):04x}000000004011")
    total = sum(int.from_bytes((header + addresses)[at : at + 2], "big") for at in range(0, 18, 2))
    checksum = (0xFFFF - total % 0xFFFF).to_bytes(2, "big")
    udp = bytes.fromhex(f"{PORT:04x}{PORT:04x}{8 + len(payload):04x}0000")
    return bytes.fromhex(f"{mac}{own_mac}0800".replace(":", "")) + header + checksum + addresses + udp + payload


@contextlib.contextmanager
def busy_ovs(fabric, node):
    """ovs-vswitchd runs for only a moment in every 200 ms."""
    pid = fabric.system.pid(node, "ovs")

    def stutter():
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.2)
        os.kill(pid, signal.SIGCONT)

    with repeating(stutter, 0.002):
        yield


def is_up(fabric, node, port):
    return port in fabric.run(node, "ip", "-brief", "link", "show", "up")


def swap_names(fabric, node, one, other):
    lines = [f"link set {one} down", f"link set {other} down", f"link set {one} name swapping"]
    lines += [f"link set {other} name {one}", f"link set swapping name {other}"]
    fabric.system.ip(node, [*lines, f"link set {one} up", f"link set {other} up"])


def hears(fabric, sender, receivers, packet):
    """Which of the receivers get it, once any does."""
    with contextlib.ExitStack() as stack:
        taps = {name: stack.enter_context(Tap(fabric, name)) for name in (sender, *receivers)}

        def heard():
            taps[sender].send(packet)
            return {name for name in receivers if taps[name].heard(packet[14:])}

        eventually(heard)
        time.sleep(0.1)
        return heard()
