"""The values through which the rest of the controller sees the reconciler. No I/O.

A `Snapshot` is the result of one pass. Neither it nor any mapping in it changes afterwards. A part that a pass did
not change is the same object as in the previous snapshot, so comparing two snapshots is cheap.

Keys, probes, channels and client sessions also change between passes. `LiveStatus` and `TunnelStatus` are copies of
that state, made when a report needs them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pqslice.controller.agent.peers.client_listener import ClientStatus
from pqslice.controller.agent.reconcile.apply.chassis import ChassisStatus
from pqslice.controller.agent.reconcile.apply.fast_path import FastPathStatus
from pqslice.controller.agent.reconcile.apply.traffic_counts import TrafficCounts
from pqslice.controller.agent.reconcile.plan.flow_compiler import CompiledSlice
from pqslice.controller.agent.reconcile.plan.port_binding import Inventory, PortBindings
from pqslice.controller.keying.key_status import BackendReading, KeyStatus
from pqslice.controller.keying.prober import ProbeState
from pqslice.controller.keying.tunnel_spec import DesiredTunnel, TunnelId
from pqslice.controller.protocol.base import FastPathKind
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.report import Condition, NodeFacts
from pqslice.dpu.backend import Capability
from pqslice.dpu.host.links import Link


@dataclass(frozen=True)
class DropCounters:
    """How many packets OVS had dropped when its flows were last read back."""

    by_flows: Mapping[tuple[int, str], int] = field(default_factory=dict)  # by VNI and cause; VNI 0 is for no slice
    by_meters: Mapping[int, int] = field(default_factory=dict)  # by slice number


@dataclass(frozen=True)
class Snapshot:
    """What one pass found and did on a node that encrypts."""

    intent: Intent  # without any slice or tunnel that is still waiting for an ID
    facts: NodeFacts

    inventory: Inventory
    links: Mapping[str, Link]  # the interfaces at the end of the pass, when the ports have been set up
    bindings: PortBindings
    port_problems: Mapping[str, str]  # by interface, why a bound port is unusable

    tunnels: Mapping[TunnelId, DesiredTunnel]
    slices: Mapping[str, CompiledSlice]  # by slice id
    slice_numbers: Mapping[str, int]  # by slice id
    refused_slices: Mapping[str, str]  # by slice id, why OVS would not take the slice's flows
    slices_in_software: Mapping[int, str]  # by VNI, why a slice's flows are not in the NIC despite packet offload

    capability: Capability  # of the backend
    has_kernel_datapath: bool
    fast_path: FastPathStatus
    chassis: ChassisStatus
    guarantee_problem: str  # why guaranteed bandwidth is not enforced
    drops: DropCounters
    traffic: TrafficCounts | None  # None while the backend has failed
    backend_read_at: float  # when the backend was last read, on the monotonic clock
    repairs: Condition | None  # the drift that was repaired lately


@dataclass(frozen=True)
class LiveStatus:
    """The node-wide state that can change before the next pass ends."""

    backend_failure: Condition | None  # why all tunnels are suspended
    backend_reading: BackendReading
    channel_problems: Mapping[str, str]  # by peer; the text is empty if the channel is open
    client_listener_problem: str


class TunnelStatus(NamedTuple):
    """The current state of one tunnel."""

    keys: KeyStatus
    probe: ProbeState  # only for a tunnel to a node
    client: ClientStatus | None  # only for a tunnel to an edge client


@dataclass(frozen=True)
class SteeringSnapshot:
    """What one pass found and did on a steering node."""

    intent: Intent
    facts: NodeFacts
    inventory: Inventory
    links: Mapping[str, Link]  # the interfaces at the end of the pass, when the ports have been set up
    bindings: PortBindings
    port_problems: Mapping[str, str]  # by interface
    port_numbers: Mapping[str, int]  # in OpenFlow, by the guest's `port`
    fast_path: FastPathKind
    drops: Mapping[tuple[int, str], int]  # by OpenFlow port and cause; port 0 is for no guest
    repairs: Condition | None
