"""`EndpointTable`: a slice's endpoints by name, which can also be found by node, port and address.

A slice may have thousands of endpoints that come and go one at a time. Nothing here visits them all for one change.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, Self, TypeVar

from pydantic import AfterValidator, SerializerFunctionWrapHandler, WrapSerializer

from pqslice.common.tables import IndexedTable
from pqslice.controller.model.subnets import Interface

_MIN_INDEXED_ENDPOINTS = 8  # visiting fewer is quicker than making an index and copying it with the table


class _EndpointLike(Protocol):
    """What the table reads of the topology's `Endpoint`, which is defined in a module that imports this one."""

    @property
    def node(self) -> str: ...
    @property
    def port(self) -> str: ...
    @property
    def mac(self) -> str | None: ...
    @property
    def ip(self) -> Sequence[Interface] | None: ...
    @property
    def locations(self) -> Sequence[Self]: ...


_Endpoint = TypeVar("_Endpoint", bound=_EndpointLike)


class EndpointTable(IndexedTable[str, _Endpoint]):
    """A slice's endpoints by name. An endpoint that is moving counts as being on both of its nodes and ports."""

    __slots__ = ("_nodes",)

    def __init__(self, entries: Mapping[str, _Endpoint] | Iterable[tuple[str, _Endpoint]] = ()) -> None:
        super().__init__(entries)
        self._nodes: tuple[str, ...] | None = None  # a cache

    def copy(self) -> Self:
        duplicate = super().copy()
        duplicate._nodes = self._nodes
        return duplicate

    def __setitem__(self, name: str, endpoint: _Endpoint) -> None:
        self._nodes = None
        super().__setitem__(name, endpoint)

    def __delitem__(self, name: str) -> None:
        self._nodes = None
        super().__delitem__(name)

    @property
    def nodes(self) -> tuple[str, ...]:
        """The nodes that have an endpoint, sorted."""
        if self._nodes is None:
            if len(self) < _MIN_INDEXED_ENDPOINTS:
                self._nodes = tuple(sorted({node for endpoint in self.values() for node in _nodes(endpoint)}))
            else:
                self._nodes = tuple(sorted(self.index(_nodes).groups))
        return self._nodes

    def names_on_node(self, node: str) -> Collection[str]:
        if len(self) < _MIN_INDEXED_ENDPOINTS:
            return [name for name, endpoint in self.items() if node in _nodes(endpoint)]
        return self.index(_nodes)[node]

    def names_on_port(self, node: str, port: str) -> Collection[str]:
        return self.index(_ports)[node, port]

    def names_with_address(self, address: object) -> Collection[str]:
        """The endpoints that have this MAC address as `mac`, or this IP address in `ip`."""
        return self.index(_addresses)[address]

    def on_node(self, node: str) -> dict[str, _Endpoint]:
        """The node's endpoints, each as it appears on that node."""
        return {name: self.located_on(node, name) for name in self.names_on_node(node)}

    def located_on(self, node: str, name: str) -> _Endpoint:
        """The endpoint as it appears on this node, which must be one of its nodes."""
        return next(location for location in self[name].locations if location.node == node)


def _nodes(endpoint: _EndpointLike) -> list[str]:
    return [location.node for location in endpoint.locations]


def _ports(endpoint: _EndpointLike) -> list[tuple[str, str]]:
    return [(location.node, location.port) for location in endpoint.locations]


def _addresses(endpoint: _EndpointLike) -> Iterator[object]:
    if endpoint.mac:
        yield endpoint.mac
    for interface in endpoint.ip or ():
        yield interface.ip


def _read_table(endpoints: dict[str, _Endpoint]) -> EndpointTable[_Endpoint]:
    return EndpointTable(endpoints)


def _write_table(table: EndpointTable[_Endpoint], write_dict: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
    # This has no return type, because pydantic would put that into the JSON schema in place of the mapping's.
    return write_dict(dict(table.items()))


# With these annotations, a model's field that is a plain mapping in JSON holds an `EndpointTable`.
READ_AS_TABLE = AfterValidator(_read_table)
WRITE_AS_DICT = WrapSerializer(_write_table)
