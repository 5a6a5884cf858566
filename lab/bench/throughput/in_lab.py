"""The site on this machine: a lab that grows from stage to stage where it can, with the baselines beside it."""

import contextlib
import pathlib
from collections.abc import Iterator
from ipaddress import ip_interface

from pqslice.common.errors import PqsliceError
from pqslice.common.namespaces import run_in
from pqslice.controller.client import Client, path_of
from pqslice.lab import builder
from pqslice.lab.bench import rig, wireguard
from pqslice.lab.bench.load.messages import Describe
from pqslice.lab.bench.load.meter import Meter
from pqslice.lab.bench.rig import NODES, Progress
from pqslice.lab.bench.throughput import baselines, stages
from pqslice.lab.bench.throughput.conditions import SECONDS_TO_SETTLE, Missing
from pqslice.lab.bench.throughput.plan import CLEAR, SLICE, WIREGUARD, Case, Stage
from pqslice.lab.bench.throughput.sweeping import Findings, Scene
from pqslice.lab.bench.throughput.trials import Pair, Path
from pqslice.lab.lab import Lab
from pqslice.lab.system import System, run
from pqslice.lab.wiring import SERVER, Wiring

# Linux halves a slow stream's TSO frames for each 2^N us of its round trip. The default, 9, is too short for OVS.
SENDER_SYSCTLS = {"net.ipv4.tcp_tso_rtt_log": "14"}


class InLab:
    def __init__(self, backend: str, settings: Describe, progress: Progress) -> None:
        self._backend, self._settings, self._progress = backend, settings, progress
        self._host = Meter().describe(settings)
        self.findings = Findings(self._host.model_dump(exclude={"boot", "name"}))
        self._standing: tuple[Stage, Lab] | None = None
        self._takedown = contextlib.ExitStack()

    def close(self) -> None:
        self._standing = None
        self._takedown.close()

    @contextlib.contextmanager
    def build(self, stage: Stage, only: set[str] | None) -> Iterator[Scene]:
        lab = self._lab_for(stage)
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(lab.client())
            if stage.capacity and not stage.is_declared:
                _forget_capacity(client, stage)
            backend = self.findings.backend = client.get(path_of("nodes", NODES[1]))["backend"]
            self.findings.versions["Open vSwitch"] = run("ovs-vswitchd", "--version").splitlines()[0].split()[-1]
            built = {SLICE: (lab.system, lab.notes.wiring)}
            for name in (CLEAR, *baselines.VPNS):
                if (only is None or name in only) and self._is_there(name):
                    self._progress(f"building {name}")
                    baseline = baselines.build(f"{lab.system.name}-{name[0]}", stage, backend, baselines.VPNS.get(name))
                    try:
                        built[name] = stack.enter_context(baseline)
                    except PqsliceError as error:
                        if name == CLEAR:
                            raise
                        self.findings.missing.append(f"{name} could not be set up: {error}")

            @contextlib.contextmanager
            def prepare(case: Case) -> Iterator[None]:
                if case.offload:
                    raise Missing("a veth has no offload modes; measure real devices with --from, --to and --node")
                _set_wire(built, case.wire == "segmented")
                yield

            ordered = sorted(built, key=lambda name: name != CLEAR)
            yield Scene({name: self._path(*built[name], stage) for name in ordered}, lambda: client, prepare)

    def _lab_for(self, stage: Stage) -> Lab:
        """Starting a lab takes longer than most cases, so the last one is changed if it can be."""
        topology = stages.with_guests(stage) if stage.layout == "keys in the guest" else stages.topology(stage)
        if self._standing and self._standing[0].can_grow_into(stage):
            lab = self._standing[1]
            lab.change(topology, rig.START_TIMEOUT, self._progress)
        else:
            self.close()
            lab = self._takedown.enter_context(rig.running(topology, self._backend, self._progress))
            lab.system.stop(SERVER, "follower")  # it would take processor time, and rebuild the link
        self._standing = stage, lab
        return lab

    def _is_there(self, name: str) -> bool:
        if (vpn := baselines.VPNS.get(name)) is None:
            return True
        if reason := vpn.missing():
            self.findings.missing.append(reason)
            return False
        self.findings.versions[name] = vpn.version()
        if name == WIREGUARD and (reason := wireguard.outdated()):
            self.findings.missing.append(reason)
            self.findings.outdated = [name]
        return True

    def _path(self, system: System, wiring: Wiring, stage: Stage) -> Path:
        def pair(number: int) -> Pair:
            near, far = ((wiring.tenants | wiring.clients)[f"s{number}/{node}"] for node in NODES)
            sender, receiver = (Meter(system.namespace(each.place)) for each in (near, far))
            sender.describe(self._settings)
            self.findings.sender_sysctls = run_in(system.namespace(near.place), _tune_sender)
            return Pair(sender, receiver, ip_interface(far.addresses[0]).ip)

        watcher = Meter(system.namespace(NODES[0]), wiring.uplinks[NODES[0]])
        return Path([pair(number) for number in range(1, stage.slices + 1)], [(watcher, self._host)])


def _tune_sender() -> dict[str, str]:
    """Returns those that this kernel has, as read back."""
    taken = {}
    for key, value in SENDER_SYSCTLS.items():
        if (file := pathlib.Path("/proc/sys", *key.split("."))).exists():
            file.write_text(value)
            taken[key] = file.read_text().strip()
    return taken


def _forget_capacity(client: Client, stage: Stage) -> None:
    """The link stays as slow, but the nodes no longer hold back a share of it for guarantees."""
    unlimited = stages.topology(stage.model_copy(update={"capacity": None}))
    client.call("PUT", path_of("topology"), unlimited.declared(), wait=SECONDS_TO_SETTLE)


def _set_wire(built: dict[str, tuple[System, Wiring]], is_real: bool) -> None:
    for system, wiring in built.values():
        for node, uplink in wiring.uplinks.items():
            builder.set_real_wire(system, node, uplink, is_real)
