"""The types of single values in a topology. Each parses the text that a user typed, and formats it canonically.

The types are at the end of this module. Each is an `Annotated` Python type, whose annotation comes from `scalar` or one
of the functions like it. A parser raises `ValueError` with the message that the user sees.
"""

import difflib
import functools
import ipaddress
import re
from collections.abc import Callable, Iterable, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from pqslice.common.errors import printable
from pqslice.controller.model import units

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"  # the name of a node, slice, tenant and so on
NAME_RULE = "a name: up to 63 letters, digits, `_`, `.` and `-`, led by a letter or digit"
PORT_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,14}"  # the name of a network interface
IFACE_ID_PREFIX = "iface-id:"  # starts a `port` that names an OVS port by its `external_ids:iface-id`
# The name that `pqslice-cni` gives the node's end of a container's veth. The digits are random.
CONTAINER_VETH_PREFIX = "pqs-v"
CONTAINER_VETH = re.compile(CONTAINER_VETH_PREFIX + r"[0-9a-f]{10}")
_IFACE_ID_PATTERN = IFACE_ID_PREFIX + r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}"
MAX_LIST_LENGTH = 64
MAX_NODES = 1024
ALL_NODES: Final = "all"
_MIN_SUBNET_PREFIX_LENGTH = 8
_MIN_SUBNET_SIZE = 4
_NOT_FOR_SUBNETS = [ipaddress.ip_network(text) for text in ("0.0.0.0/8", "255.0.0.0/8", "::/8", "fe80::/10")]
_PORT_NAME_RULE = "an interface name: up to 15 letters, digits, `_`, `.` and `-`"
_PORT_NAME = re.compile(PORT_NAME_PATTERN)
_NUMBER = re.compile(r"[0-9]{1,18}|0[xX][0-9a-fA-F]{1,15}")
_MAX_FREE_TEXT_LENGTH = 1000
_MAX_HOST_NAME_LENGTH = 253

# A slice's addresses are parsed again at each step from the API to a node, and parsing an address is slow.
_cached = functools.lru_cache(maxsize=4096)


class AutoAddresses(tuple[IPv4Interface | IPv6Interface, ...]):
    """The value of `ip: auto`. It holds no address, because the server has yet to give one out."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AutoAddresses)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(AutoAddresses)

    def __repr__(self) -> str:
        return "auto"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message that suggests the most similar of the `known` words, or "" if none is similar."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    similar = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return f"; did you mean `{by_lower_case[similar[0]]}`?" if similar else ""


def _require_text(value: object) -> str:
    if type(value) is str:
        return value
    if isinstance(value, list):
        raise ValueError("expected one value, not a list")
    if isinstance(value, dict):
        raise ValueError("expected one value, not a mapping")
    if value is None:
        raise ValueError("has no value; give one, or remove it")
    return str(value)


def _as_list(value: object) -> Sequence[object]:
    """Wherever a list is expected, a single value counts as a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def _parse_without_duplicates(parse: Callable[[str], Any], items: Iterable[object]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(parse(_require_text(item)) for item in items))


def _annotation(parse: Callable[[Any], Any], serialise: Callable[[Any], Any], json_schema: dict[str, Any]) -> Any:
    """An annotation that replaces pydantic's own validation, serialisation and JSON schema of a type."""
    serializer = core_schema.plain_serializer_function_ser_schema(serialise)

    def make_core_schema(*_: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(parse, serialization=serializer)

    return GetPydanticSchema(make_core_schema, get_pydantic_json_schema=lambda *_: dict(json_schema))


def scalar(parse: Callable[[str], Any], serialise: Callable[[Any], Any] = str, **json_schema: Any) -> Any:
    """The annotation for a single value, which `parse` reads from its text."""
    return _annotation(lambda value: parse(_require_text(value)), serialise, {"type": "string", **json_schema})


def _parse_list(parse: Callable[[str], Any], value: object) -> tuple[Any, ...]:
    items = _as_list(value)
    if len(items) > MAX_LIST_LENGTH:
        raise ValueError(f"has {len(items)} entries; the limit is {MAX_LIST_LENGTH}")
    return _parse_without_duplicates(parse, items)


def _format_list(items: tuple[Any, ...]) -> list[str]:
    return [str(item) for item in items]


def _format_one_or_list(items: tuple[Any, ...]) -> str | list[str]:
    return str(items[0]) if len(items) == 1 else _format_list(items)


def _one_or_more_schema(*examples: str) -> dict[str, Any]:
    list_schema = {"type": "array", "items": {"type": "string"}, "maxItems": MAX_LIST_LENGTH}
    return {"anyOf": [{"type": "string"}, list_schema], "examples": list(examples)}


def one_or_more(parse: Callable[[str], Any], *, example: str, unwrap_single: bool = False) -> Any:
    """The annotation for a value or a list of values. With `unwrap_single`, a list of one is written as its value."""
    serialise = _format_one_or_list if unwrap_single else _format_list
    return _annotation(functools.partial(_parse_list, parse), serialise, _one_or_more_schema(example))


def _normalise_choice(text: str) -> str:
    return re.sub(r"[-_ ]", "", text.lower())


def choice_parser(literal: Any, **aliases: str) -> Callable[[str], str]:
    """A parser for the values of a `Literal` type, which ignores case, spaces, `-` and `_`.

    `aliases` maps other spellings, in lower case and without those characters, to the values that they mean.
    """
    options: tuple[str, ...] = get_args(literal)
    by_spelling = {_normalise_choice(option): option for option in options} | aliases

    def parse(text: str) -> str:
        spelling = _normalise_choice(text)
        if spelling not in by_spelling:
            raise ValueError(f"`{printable(text)}` is not one of {', '.join(options)}{suggestion(text, options)}")
        return by_spelling[spelling]

    return parse


def choice(literal: Any, **aliases: str) -> Any:
    """The annotation for one of the values of a `Literal` type."""
    return scalar(choice_parser(literal, **aliases), enum=list(get_args(literal)))


def choices(literal: Any) -> Any:
    """The annotation for one or more of the values of a `Literal` type."""
    options = get_args(literal)
    parse = choice_parser(literal)

    def parse_all(value: object) -> tuple[str, ...]:
        items = _as_list(value)
        if not items:
            raise ValueError(f"is empty; list some of {', '.join(options)}")
        return _parse_without_duplicates(parse, items)

    item_schema = {"type": "string", "enum": list(options)}
    list_schema = {"type": "array", "items": item_schema, "minItems": 1}
    return _annotation(parse_all, list, {"anyOf": [item_schema, list_schema]})


def number(lowest: int, highest: int) -> Any:
    """The annotation for a whole number in a range, in decimal or with 0x in hex."""

    def parse(text: str) -> int:
        if _NUMBER.fullmatch(text):
            value = int(text, 16 if "x" in text.lower() else 10)
            if lowest <= value <= highest:
                return value
        raise ValueError(f"`{printable(text)}` is not a whole number from {lowest} to {highest}")

    return scalar(parse, int, type="integer", minimum=lowest, maximum=highest)


def quantity(
    parse: Callable[[str], int], serialise: Callable[[int], str], *, lowest: int, highest: int, example: str
) -> Any:
    """The annotation for a number with a unit, in a range."""

    def parse_in_range(text: str) -> int:
        text = text.strip()
        value = parse(text)
        if not lowest <= value <= highest:
            raise ValueError(f"`{text}` is not between {serialise(lowest)} and {serialise(highest)}")
        return value

    return scalar(parse_in_range, serialise, type=["string", "integer"], examples=[example])


def matching(pattern: str, what: str) -> Any:
    """The annotation for text that matches `pattern`. `what` describes such text, for the error message."""
    expression = re.compile(pattern)

    def parse(text: str) -> str:
        if not expression.fullmatch(text):
            raise ValueError(f"`{printable(text)}` is not {what}")
        return text

    return scalar(parse, pattern=f"^{pattern}$")


def _parse_free_text(text: str) -> str:
    if len(text) > _MAX_FREE_TEXT_LENGTH or "\0" in text:
        raise ValueError(f"is longer than {_MAX_FREE_TEXT_LENGTH:,} characters, or holds a NUL")
    return text


def parse_flag(text: str) -> bool:
    if text.lower() in ("true", "yes", "on"):
        return True
    if text.lower() in ("false", "no", "off"):
        return False
    raise ValueError(f"`{printable(text)}` is not true or false")


def _parse_slice_differentiator(text: str) -> str:
    if not re.fullmatch(r"(0[xX])?[0-9a-fA-F]{6}", text):
        raise ValueError(f"`{printable(text)}` is not six hex digits, like 00a1b2")
    return text[-6:].lower()


@_cached
def _parse_interface(text: str) -> IPv4Interface | IPv6Interface:
    """Parses an address that an interface can have, with an optional prefix length."""
    try:
        interface = ipaddress.ip_interface(text)
    except ValueError:
        raise ValueError(f"`{printable(text)}` is not an IPv4 or IPv6 address, like 10.1.0.1") from None
    has_zone = "%" in text
    if has_zone or interface.ip.is_multicast or interface.ip.is_unspecified or interface.ip.is_loopback:
        raise ValueError(f"`{printable(text)}` cannot be an interface's address")
    return interface


def _format_interface(interface: IPv4Interface | IPv6Interface) -> str:
    """Leaves out the prefix length of a single address, which is /32 or /128."""
    return str(interface.ip if interface.network.num_addresses == 1 else interface)


@_cached
def _parse_address(text: str) -> IPv4Address | IPv6Address:
    address = _parse_interface(text).ip
    if "/" in text:
        raise ValueError(f"takes an address without a prefix length; write {address}")
    if isinstance(address, IPv6Address) and (address.is_link_local or address.ipv4_mapped):
        raise ValueError(f"`{text}` is link-local or a mapped IPv4 address; use a routable one")
    return address


def _parse_network(text: str) -> IPv4Network | IPv6Network:
    try:
        # `ip_interface` would accept an IPv6 zone such as %eth0. Replacing the % makes it fail.
        interface = ipaddress.ip_interface(text.replace("%", "!"))
    except ValueError:
        raise ValueError(f"`{printable(text)}` is not a prefix, like 198.18.1.0/24") from None
    if interface.ip != interface.network.network_address:
        raise ValueError(f"`{text}` has host bits set; write {interface.network}, or the address alone")
    return interface.network


# With colons or hyphens, in three dotted groups, or without separators.
_MAC = re.compile(r"([0-9a-f]{2}[:-]){5}[0-9a-f]{2}|([0-9a-f]{4}\.){2}[0-9a-f]{4}|[0-9a-f]{12}")


def _parse_mac(text: str) -> str:
    if not _MAC.fullmatch(text.lower()):
        raise ValueError(f"`{printable(text)}` is not a MAC address, like 02:00:00:00:00:01")
    octets = bytes.fromhex(re.sub(r"[:.-]", "", text))
    is_multicast = octets[0] & 1
    if is_multicast or not any(octets):
        raise ValueError(f"`{text}` is a multicast or zero MAC address; start it with 02")
    return octets.hex(":")


def _parse_source(text: str) -> str | IPv4Network | IPv6Network:
    """Parses an entry of an endpoint's `allow`, which is a MAC address or a prefix."""
    return _parse_mac(text) if _MAC.fullmatch(text.lower()) else _parse_network(text)


def _parse_pool(text: str) -> IPv4Network | IPv6Network:
    network = _parse_network(text)
    first = network.network_address
    if first.is_multicast or first.is_loopback or first.is_unspecified:
        raise ValueError(f"`{text}` does not hold addresses that an interface can have")
    return network


def _parse_subnet(text: str) -> IPv4Network | IPv6Network:
    subnet = _parse_pool(text)
    if subnet.num_addresses < _MIN_SUBNET_SIZE or subnet.prefixlen < _MIN_SUBNET_PREFIX_LENGTH:
        lengths = f"/{_MIN_SUBNET_PREFIX_LENGTH} to /{subnet.max_prefixlen - 2}"
        raise ValueError(f"`{text}` needs a prefix length from {lengths}")
    if any(special.version == subnet.version and special.overlaps(subnet) for special in _NOT_FOR_SUBNETS):
        raise ValueError(f"`{text}` holds link-local or reserved addresses; use a routable prefix")
    return subnet


def _parse_subnets(value: object) -> tuple[IPv4Network | IPv6Network, ...]:
    subnets = _parse_list(_parse_subnet, value)
    if not subnets or len({subnet.version for subnet in subnets}) < len(subnets):
        raise ValueError("takes one IPv4 prefix, one IPv6 prefix, or one of each")
    return tuple(sorted(subnets, key=lambda subnet: subnet.version))


def _parse_endpoint_addresses(value: object) -> tuple[IPv4Interface | IPv6Interface, ...]:
    items = _as_list(value)
    if isinstance(value, AutoAddresses) or list(items) == ["auto"]:
        return AutoAddresses()
    if "auto" in items:
        raise ValueError("`auto` stands alone, and gives an address from each of the slice's subnets")
    return _parse_list(_parse_interface, items)


def _format_endpoint_addresses(addresses: tuple[IPv4Interface | IPv6Interface, ...]) -> str | list[str]:
    return "auto" if isinstance(addresses, AutoAddresses) else _format_one_or_list(addresses)


def _parse_endpoint_port(text: str) -> str:
    if text.startswith(IFACE_ID_PREFIX):
        if not re.fullmatch(_IFACE_ID_PATTERN, text):
            rule = "up to 128 letters, digits, `_`, `.`, `:` and `-`, led by a letter or digit"
            raise ValueError(f"`{printable(text)}` needs an id after `{IFACE_ID_PREFIX}`: {rule}")
    elif not _PORT_NAME.fullmatch(text):
        raise ValueError(f"`{printable(text)}` is not {_PORT_NAME_RULE}")
    return text


def _parse_node_selection(value: object) -> str | tuple[str, ...]:
    """Parses `all`, or node names. A node that is called "all" can be given in a list."""
    if value == ALL_NODES:
        return ALL_NODES
    items = _as_list(value)
    if len(items) > MAX_NODES:
        raise ValueError(f"has {len(items):,} entries; the limit is {MAX_NODES:,}")
    names = _parse_without_duplicates(str, items)
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(f"`{printable(name)}` is not a node's name")
    return names


def _format_node_selection(nodes: str | tuple[str, ...]) -> str | list[str]:
    return nodes if isinstance(nodes, str) else list(nodes)


def _parse_host(text: str) -> str:
    looks_like_address = re.fullmatch(r"[0-9.]+|.*:.*", text)
    if looks_like_address:
        return str(_parse_address(text))
    if len(text) > _MAX_HOST_NAME_LENGTH or not re.fullmatch(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*", text):
        raise ValueError(f"`{printable(text)}` is not an address or a host name, like edge.example.net")
    return text.lower()


_OVSDB_REMOTE = re.compile(
    r"unix:/[^\0]{1,100}|(?:tcp|ssl):(?:\[[0-9a-fA-F:.]+\]|\w[\w-]{0,62}(?:\.[\w-]{1,63})*):(?P<port>\d{1,5})", re.ASCII
)


def _is_ovsdb_remote(text: str) -> bool:
    match = _OVSDB_REMOTE.fullmatch(text)
    if not match:
        return False
    return match["port"] is None or 1 <= int(match["port"]) <= 65535


def _parse_ovsdb_remotes(value: object) -> tuple[str, ...]:
    """Parses a database's addresses, given as a list or, as OVN writes them, separated by commas."""
    remotes: list[str] = []
    for item in _as_list(value):
        remotes += (part.strip() for part in _require_text(item).split(","))
    for remote in remotes:
        if not _is_ovsdb_remote(remote):
            raise ValueError(f"`{printable(remote)}` is not tcp:HOST:PORT, ssl:HOST:PORT or unix:/PATH")
    if not 1 <= len(remotes) <= MAX_LIST_LENGTH:
        raise ValueError(f"needs 1 to {MAX_LIST_LENGTH} addresses")
    return tuple(dict.fromkeys(remotes))


# Names and text.
Name = Annotated[str, matching(NAME_PATTERN, NAME_RULE)]
PortName = Annotated[str, matching(PORT_NAME_PATTERN, _PORT_NAME_RULE)]
EndpointPort = Annotated[str, scalar(_parse_endpoint_port, pattern=f"^({PORT_NAME_PATTERN}|{_IFACE_ID_PATTERN})$")]
FileName = Annotated[
    str, matching(NAME_PATTERN, "a plain file name; the file goes in each node's /var/lib/pqslice/node/psk")
]
FilePath = Annotated[str, matching(r"/[^\x00-\x1f]{1,1000}", "an absolute path")]
FreeText = Annotated[str, scalar(_parse_free_text, maxLength=_MAX_FREE_TEXT_LENGTH)]
Flag = Annotated[bool, scalar(parse_flag, bool, type="boolean")]
SliceDifferentiator = Annotated[str, scalar(_parse_slice_differentiator, pattern="^[0-9a-fA-F]{6}$")]
_NODE_SELECTION_SCHEMA = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "maxItems": MAX_NODES}],
    "examples": [ALL_NODES, ["dpu-a", "dpu-b"]],
}
NodeSelection = Annotated[
    Literal["all"] | tuple[str, ...], _annotation(_parse_node_selection, _format_node_selection, _NODE_SELECTION_SCHEMA)
]

# Addresses. An `Interface` is an address with a prefix length, as in the `ipaddress` module.
Address = Annotated[IPv4Address | IPv6Address, scalar(_parse_address, examples=["192.0.2.1"])]
Network = Annotated[IPv4Network | IPv6Network, scalar(_parse_network, examples=["198.18.1.0/24"])]
Interface = Annotated[
    IPv4Interface | IPv6Interface, scalar(_parse_interface, _format_interface, examples=["10.1.0.1/24"])
]
Pool = Annotated[IPv4Network | IPv6Network, scalar(_parse_pool, examples=["10.1.0.128/25"])]
Mac = Annotated[str, scalar(_parse_mac, examples=["02:00:00:00:00:01"])]
Host = Annotated[str, scalar(_parse_host, examples=["edge.example.net"])]
PortNumber = Annotated[int, number(1, 65535)]
Networks = Annotated[tuple[IPv4Network | IPv6Network, ...], one_or_more(_parse_network, example="172.16.0.0/24")]
Interfaces = Annotated[
    tuple[IPv4Interface | IPv6Interface, ...], one_or_more(_parse_interface, example="10.1.0.1/24", unwrap_single=True)
]
EndpointAddresses = Annotated[
    tuple[IPv4Interface | IPv6Interface, ...],
    _annotation(_parse_endpoint_addresses, _format_endpoint_addresses, _one_or_more_schema("10.1.0.1/24", "auto")),
]
Addresses = Annotated[tuple[IPv4Address | IPv6Address, ...], one_or_more(_parse_address, example="10.1.0.53")]
AddressByFamily = Annotated[
    tuple[IPv4Address | IPv6Address, ...], one_or_more(_parse_address, example="10.1.0.254", unwrap_single=True)
]
Subnets = Annotated[
    tuple[IPv4Network | IPv6Network, ...],
    _annotation(_parse_subnets, _format_one_or_list, _one_or_more_schema("10.1.0.0/24")),
]
Sources = Annotated[tuple[str | IPv4Network | IPv6Network, ...], one_or_more(_parse_source, example="10.45.0.0/16")]

# Quantities, in bit/s, bytes and seconds.
Rate = Annotated[int, quantity(units.parse_rate, units.format_rate, lowest=10**3, highest=10**14, example="10G")]
Size = Annotated[int, quantity(units.parse_size, units.format_size, lowest=10**3, highest=10**15, example="64TB")]
Duration = Annotated[
    int, quantity(units.parse_duration, units.format_duration, lowest=1, highest=365 * 86400, example="1h30m")
]

# OVN.
ChassisName = Annotated[str, matching(r"[^\x00-\x1f]{1,255}", "the name of an OVN chassis")]
SwitchName = Annotated[str, matching(r"[^\x00-\x1f]{1,255}", "a logical switch's name or UUID")]
_OVSDB_REMOTES_SCHEMA = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}],
    "examples": ["tcp:192.0.2.10:6641"],
}
OvsdbRemotes = Annotated[tuple[str, ...], _annotation(_parse_ovsdb_remotes, ",".join, _OVSDB_REMOTES_SCHEMA)]
