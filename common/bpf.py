"""Packet filters as classic BPF, which tc runs on any kernel without a compiler or a loader. Pure."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

MAX_INSTRUCTIONS = 4096  # in one program
MAX_VALUES = 100  # in one test, because a jump reaches only 255 instructions

# Offsets count from the start of the frame. Linux gives these negative ones a meaning of their own.
NETWORK_HEADER = -0x100000
_PROTOCOL = -0x1000

_LOAD = {4: 0x20, 2: 0x28, 1: 0x30}  # by size in bytes
_AND, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x15, 0x06
_DROP, _NEXT_FILTER = 2, -1  # TC_ACT_SHOT and TC_ACT_UNSPEC
_ALL_BITS = 0xFFFFFFFF

ETHERTYPES = {4: 0x0800, 6: 0x86DD}  # by IP version


class Instruction(NamedTuple):
    code: int
    if_true: int = 0
    if_false: int = 0
    operand: int = 0


@dataclass(frozen=True)
class Test:
    """Holds if the field, under the mask, has one of the values."""

    offset: int
    size: int
    values: tuple[int, ...]
    mask: int = _ALL_BITS


Rule = Sequence[Test]  # drops a packet for which every test holds
Program = str  # as `tc ... bpf bytecode` takes it


def protocol_is(ethertype: int) -> Test:
    """As the kernel knows it, so it also works on a link that is not Ethernet."""
    return Test(_PROTOCOL, 4, (ethertype,))


def address_in(offset: int, prefix: IPv4Network | IPv6Network) -> list[Test]:
    address, mask = prefix.network_address.packed, prefix.netmask.packed
    tests = []
    for start in range(0, len(address), 4):
        value = int.from_bytes(address[start : start + 4], "big")
        bits = int.from_bytes(mask[start : start + 4], "big")
        if bits:
            tests.append(Test(offset + start, 4, (value,), bits))
    return tests


def assemble(rules: Iterable[Rule]) -> list[Program]:
    """As few programs as hold the rules. They may run in any order."""
    programs: list[list[Instruction]] = []
    for rule in rules:
        for part in _within_reach(rule):
            instructions = _compile(part)
            if not programs or len(programs[-1]) + len(instructions) >= MAX_INSTRUCTIONS:
                programs.append([])
            programs[-1] += instructions
    return [_text([*program, Instruction(_RETURN, operand=_NEXT_FILTER)]) for program in programs]


def _within_reach(rule: Rule) -> Iterator[Rule]:
    """Splits a rule with long lists of values. One with an empty list can never hold, and yields nothing."""

    def pieces(test: Test) -> list[Test]:
        starts = range(0, len(test.values), MAX_VALUES)
        return [Test(test.offset, test.size, test.values[start : start + MAX_VALUES], test.mask) for start in starts]

    return itertools.product(*map(pieces, rule))


def _compile(rule: Rule) -> list[Instruction]:
    """Built from the end, so that each test knows how far it is to the next rule."""
    instructions = [Instruction(_RETURN, operand=_DROP)]
    for test in reversed(rule):
        steps = [Instruction(_LOAD[test.size], operand=test.offset)]
        if test.mask != _ALL_BITS:
            steps.append(Instruction(_AND, operand=test.mask))
        for position, value in enumerate(test.values, 1):
            values_left = len(test.values) - position
            to_next_rule = 0 if values_left else len(instructions)
            steps.append(Instruction(_JUMP_IF_EQUAL, values_left, to_next_rule, value))
        instructions = steps + instructions
    assert len(instructions) <= 255, "a rule may have two long lists at most"
    return instructions


def _text(program: list[Instruction]) -> Program:
    steps = (f"{step.code} {step.if_true} {step.if_false} {step.operand & _ALL_BITS}" for step in program)
    return ",".join([str(len(program)), *steps])
