"""Seeded faults on a running fabric, under numbered frames, with the underlay watched."""

import contextlib
import random
import time

from pqslice.lab.wiring import NETWORK, interface_for
from support import IN_VM, eventually, holdings
from support.fabric import pair
from support.traffic import CANARY, Stream, Tap, Wire

PER_SECOND = 20 if IN_VM else 100


class Chaos:
    """`slices` gives the two nodes of each slice that carries frames. A fault returns the nodes that may lose some."""

    def __init__(self, fabric, slices, seed):
        self.fabric, self.slices, self.dice = fabric, slices, random.Random(seed)
        self.nodes = sorted({node for nodes in slices.values() for node in nodes})
        self.servers = list(fabric.lab.info()["servers"])
        self.has_extra, self.story = False, []
        fabric.was_damaged = True

    def hold_on(self):
        time.sleep(self.dice.uniform(0.1, 1))

    def change_slices(self):
        """Without waiting, so that the fault meets the change."""
        api = self.fabric.api
        if self.has_extra:
            api.delete("/slices/extra").raise_for_status()
        else:
            body = pair(7, *self.dice.sample(self.nodes, 2), bandwidth={"max": "1G"}, dscp=self.dice.choice([0, 10]))
            api.put("/slices/extra", json=body).raise_for_status()
        self.has_extra = not self.has_extra
        api.post("/rekey").raise_for_status()
        time.sleep(self.dice.uniform(0, 0.03))

    def restart(self, target, process):
        self.fabric.lab.stop(target, process, kill=True)
        self.hold_on()
        self.fabric.lab.start(target, process)

    def kill_controller(self, node):
        self.restart(node, "controller")

    def pause_controller(self, node):
        with self.fabric.paused(node, "controller"):
            self.change_slices()
            self.hold_on()

    def kill_server(self, _):
        self.restart(self.dice.choice(self.servers), None)

    def pause_server(self, _):
        with self.fabric.paused(f"@{self.dice.choice(self.servers)}", "server"):
            self.hold_on()

    def partition_control(self, node):
        rules = "meta l4proto tcp reject with tcp reset" if self.dice.random() < 0.5 else "meta l4proto tcp drop"
        table = f"table inet chaos {{ chain c {{ type filter hook input priority 0; {rules}; }}; }}"
        self.fabric.run(node, "nft", "-f", "-", stdin=table)
        self.change_slices()
        self.hold_on()
        self.fabric.run(node, "nft", "delete", "table", "inet", "chaos")

    def kill_engine(self, node):
        self.restart(node, "engine")
        return [node]

    def pause_engine(self, node):
        with self.fabric.paused(node, "engine"):
            self.change_slices()
            self.hold_on()
        return [node]

    def kill_ovs(self, node):
        self.restart(node, "ovs")
        return [node]

    def pause_ovs(self, node):
        with self.fabric.paused(node, "ovs"):
            self.change_slices()
            self.hold_on()
        return [node]

    def kill_node(self, node):
        self.fabric.lab.stop(node, None, kill=True)
        self.fabric.run(node, "ip", "xfrm", "state", "flush", check=False)
        self.fabric.lab.start(node, None)
        return [node]

    def cut_link(self, node):
        self.fabric.system.ip(NETWORK, [f"link set {interface_for(node)} down"])
        self.change_slices()
        self.hold_on()
        self.fabric.system.ip(NETWORK, [f"link set {interface_for(node)} up"])
        return [node]

    HITLESS = (kill_controller, pause_controller, kill_server, pause_server, partition_control)
    FAULTS = (*HITLESS, kill_engine, pause_engine, kill_ovs, pause_ovs, kill_node, cut_link)

    def until_exact(self):
        self.fabric.until_healthy()
        self.fabric.lab.settle()
        eventually(
            lambda: not holdings.differences(self.fabric), lambda: f"{self.story}: {holdings.differences(self.fabric)}"
        )

    def suffer(self, fault):
        fabric, node = self.fabric, self.dice.choice(self.nodes)
        self.story.append(f"{fault.__name__} {node}")
        with contextlib.ExitStack() as stack:
            underlay = stack.enter_context(Tap(fabric, "@network", None))
            ears = {
                name: [stack.enter_context(Tap(fabric, f"{name}/{end}")) for end in ("one", "two")]
                for name in self.slices
            }
            with contextlib.ExitStack() as running:
                streams = {name: running.enter_context(Stream(fabric, name, PER_SECOND)) for name in self.slices}
                self.change_slices()
                excused = set(fault(self, node) or ())
                status = fabric.until_healthy()
                for name in self.slices:  # a status may still be from before the fault
                    eventually(streams[name].is_flowing, lambda: f"{self.story}: {fabric.status()['warnings']}")
            wire = Wire(underlay.frames, [each["address"] for each in status["nodes"]])
            assert not wire.leaks and wire.spis, (self.story, wire.leaks[:3])
            for name, stream in streams.items():
                strays = [
                    each
                    for tap in ears[name]
                    for each in tap.frames
                    if CANARY in each and CANARY + stream.label not in each
                ]
                assert not strays and not stream.repeated, (self.story, name)
                assert stream.lost == 0 or excused & set(self.slices[name]), (self.story, name, stream.lost)

    def run(self, faults, seconds=0):
        """Each fault once, and then at random for that long."""
        deadline = time.monotonic() + seconds
        for fault in self.dice.sample(faults, len(faults)):
            self.suffer(fault)
        while time.monotonic() < deadline:
            self.suffer(self.dice.choice(faults))
            if self.dice.random() < 0.2:
                self.until_exact()
        if self.has_extra:
            self.change_slices()
        self.until_exact()
