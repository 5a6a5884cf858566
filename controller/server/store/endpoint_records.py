"""The records of a slice's endpoints.

Each endpoint is stored as a record of its own, so that adding one writes the same amount in a slice of any size. In
memory the records hang on their slice's record. Read `store_format.py` before you add, rename or remove a field.
"""

from collections.abc import Mapping
from typing import Self

from pqslice.common.tables import Table
from pqslice.controller.model.endpoint_table import EndpointTable
from pqslice.controller.model.topology import AUTO_PORT, Endpoint
from pqslice.controller.model.values import Interfaces, Mac
from pqslice.controller.protocol.attachments import Attachment
from pqslice.controller.protocol.base import Record


class EndpointRecord(Record):
    """An endpoint as it was declared, and everything that the server has allocated to it."""

    spec: Endpoint
    position: int  # the slice lists its endpoints in rising order of this
    port: str | None = None  # the port that was allocated for `port: auto`
    # The addresses that were given out for `ip: auto`. Or else the written ones, if the subnet adds a prefix length.
    ip: Interfaces = ()
    mac: Mac | None = None  # the MAC address that was given out for `ip: auto`
    attachment: Attachment | None = None  # set if nobody has declared the endpoint, but its node has attached it

    @property
    def effective(self) -> Endpoint:
        """The endpoint with its allocations filled in, as nodes receive it."""
        if not (self.port or self.ip or self.mac):
            return self.spec
        allocations = {"port": self.port, "ip": self.ip, "mac": self.mac}
        return self.spec.model_copy(update={key: value for key, value in allocations.items() if value})

    def with_spec(self, spec: Endpoint) -> Self:
        """A copy that has `spec`, and those of the allocations that still suit it."""
        keeps_port = spec.port == AUTO_PORT and spec.node == self.spec.node
        fields: dict[str, object] = {"spec": spec, "port": self.port if keeps_port else None}
        if spec.has_auto_ip:  # the guest goes on with the addresses that it has, even if they were written
            effective = self.effective
            fields |= {"ip": tuple(effective.ip or ()), "mac": None if spec.mac else effective.mac}
        elif spec.ip != self.spec.ip:
            fields |= {"ip": (), "mac": None}
        return self.model_copy(update=fields)

    def is_in_place_of(self, other: "EndpointRecord") -> bool:
        """Whether both records have the same position, and are both declared or both attached."""
        return self.position == other.position and bool(self.attachment) == bool(other.attachment)

    def __eq__(self, other: object) -> bool:
        """Which keys a spec states counts too, because an export shows only those."""
        if not isinstance(other, EndpointRecord):
            return False
        return vars(self) == vars(other) and self.spec.model_fields_set == other.spec.model_fields_set


class EndpointRecords(Table[str, EndpointRecord]):
    """A slice's endpoint records by name, in order. Use `with_changes` to get a changed version.

    `effective` has every endpoint, with its allocations. Each is also either in `declared` or in `attached`.
    """

    __slots__ = ("attached", "declared", "effective")

    def __init__(self, records: Mapping[str, EndpointRecord] = {}) -> None:
        in_order = sorted(records.items(), key=lambda item: item[1].position)
        super().__init__(in_order)
        self.declared = EndpointTable((name, record.spec) for name, record in in_order if not record.attachment)
        self.attached = Table((name, record.attachment) for name, record in in_order if record.attachment)
        self.effective = EndpointTable((name, record.effective) for name, record in in_order)

    @classmethod
    def declaring(cls, endpoints: Mapping[str, Endpoint]) -> Self:
        """The records of a new slice's endpoints."""
        numbered = enumerate(endpoints.items())
        return cls({name: EndpointRecord(spec=spec, position=position) for position, (name, spec) in numbered})

    def copy(self) -> Self:
        duplicate = super().copy()
        duplicate.declared = self.declared.copy()
        duplicate.attached = self.attached.copy()
        duplicate.effective = self.effective.copy()
        return duplicate

    @property
    def next_position(self) -> int:
        """The position that puts an endpoint after all others."""
        last_name = next(reversed(self), None)
        return 0 if last_name is None else self[last_name].position + 1

    def effective_without_attached(self) -> EndpointTable[Endpoint]:
        """The declared endpoints, with their allocations."""
        if not self.attached:
            return self.effective
        return EndpointTable((name, self.effective[name]) for name in self.declared)

    def record_for(self, name: str, spec: Endpoint) -> EndpointRecord:
        """The record that adds this endpoint at the end, or replaces the one of the same name in its place."""
        record = self.get(name)
        return record.with_spec(spec) if record else EndpointRecord(spec=spec, position=self.next_position)

    def changes_to_have(self, endpoints: Mapping[str, Endpoint]) -> dict[str, EndpointRecord | None]:
        """The changes that leave exactly these endpoints declared, in their order. Attached endpoints stay."""
        changes: dict[str, EndpointRecord | None] = {name: None for name in self.declared if name not in endpoints}
        next_position = 0
        for name, spec in endpoints.items():
            old_record = self.get(name)
            record = old_record.with_spec(spec) if old_record else EndpointRecord(spec=spec, position=next_position)
            if record.position < next_position:
                record = record.model_copy(update={"position": next_position})
            next_position = record.position + 1
            if record != old_record:
                changes[name] = record
        return changes

    def with_changes(self, changes: Mapping[str, EndpointRecord | None]) -> "EndpointRecords":
        """A copy with these records set, or removed where the value is None."""
        if not changes:
            return self
        result = self.copy()
        to_insert = {}
        for name, record in changes.items():
            old_record = self.get(name)
            if old_record and record and record.is_in_place_of(old_record):
                result._put(name, record)
                continue
            if old_record:
                result._remove(name)
            if record:
                to_insert[name] = record

        in_order = sorted(to_insert.items(), key=lambda item: item[1].position)
        if in_order and (not result or in_order[0][1].position < result.next_position):
            return EndpointRecords(dict(result.items()) | to_insert)  # a table can insert only at its end
        for name, record in in_order:
            result._put(name, record)
        return result

    def _put(self, name: str, record: EndpointRecord) -> None:
        self[name] = record
        if record.attachment:
            self.attached[name] = record.attachment
        elif record.spec is not self.declared.get(name):
            self.declared[name] = record.spec
        effective = record.effective
        if effective != self.effective.get(name):
            self.effective[name] = effective

    def _remove(self, name: str) -> None:
        del self[name]
        self.declared.pop(name, None)
        self.attached.pop(name, None)
        del self.effective[name]


class OperatorsEndpoint(Record):
    """An endpoint as operators wrote it, with its allocations. It stays if a tenant changes or removes it."""

    spec: Endpoint
