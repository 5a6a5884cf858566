"""Gives a new device its first tc filters through netlink.

That takes a fraction of a millisecond, where running `tc` takes ten, and a container waits for it as it starts.
`tc_filters.py` leaves every other case to `tc`.
"""

import contextlib
import socket
import struct
from collections.abc import Mapping

from pqslice.common.bpf import Program
from pqslice.dpu.host.rtnetlink import NLM_F_CREATE, NLM_F_EXCL, Rtnetlink, pack_attribute

# From linux/rtnetlink.h, linux/pkt_sched.h and linux/pkt_cls.h.
_RTM_NEWQDISC = 36
_RTM_NEWTFILTER = 44
_TCA_KIND = 1
_TCA_OPTIONS = 2
_TCA_BPF_OPS_LEN = 4
_TCA_BPF_OPS = 5
_TCA_BPF_FLAGS = 8
_TCA_BPF_FLAGS_GEN = 9
_ACT_DIRECT = 1
_SKIP_HW = 1
_CLSACT_HANDLE = 0xFFFF0000
_CLSACT_PARENT = 0xFFFFFFF1
_INGRESS_HOOK = 0xFFFFFFF2
_ETH_P_ALL = 3

# The device's index, a handle, its parent, and a filter's preference and protocol.
_TC_MESSAGE = struct.Struct("4xiIII")
_INSTRUCTION = struct.Struct("HBBI")


def add_first_ingress_filters(ifindex: int, preference: int, programs: Mapping[int, Program]) -> None:
    """Adds a `clsact` qdisc, and the programs by handle. Raises `OSError`, as it does if there is such a qdisc."""
    with contextlib.closing(Rtnetlink()) as netlink:
        qdisc = _TC_MESSAGE.pack(ifindex, _CLSACT_HANDLE, _CLSACT_PARENT, 0)
        netlink.request(_RTM_NEWQDISC, qdisc + pack_attribute(_TCA_KIND, b"clsact\0"), NLM_F_CREATE | NLM_F_EXCL)
        for handle, program in programs.items():
            location = _TC_MESSAGE.pack(ifindex, handle, _INGRESS_HOOK, preference << 16 | socket.htons(_ETH_P_ALL))
            settings = pack_attribute(_TCA_KIND, b"bpf\0") + _filter_options(program)
            netlink.request(_RTM_NEWTFILTER, location + settings, NLM_F_CREATE | NLM_F_EXCL)


def _filter_options(program: Program) -> bytes:
    """The same as `da skip_hw bytecode PROGRAM` on the command line of `tc`."""
    count, *instructions = program.split(",")
    bytecode = b"".join(_INSTRUCTION.pack(*map(int, instruction.split())) for instruction in instructions)
    options = [
        pack_attribute(_TCA_BPF_OPS_LEN, struct.pack("H", int(count))),
        pack_attribute(_TCA_BPF_OPS, bytecode),
        pack_attribute(_TCA_BPF_FLAGS, struct.pack("I", _ACT_DIRECT)),
        pack_attribute(_TCA_BPF_FLAGS_GEN, struct.pack("I", _SKIP_HW)),
    ]
    return pack_attribute(_TCA_OPTIONS, b"".join(options))
