"""Each step takes the whole store, as {kind: {key: record}}, to the next format.

None may change `servers` or `meta.format`, and none is changed once it is released.
"""

from pqslice.common.formats import Document


def to_format_2(store: Document) -> Document:
    """Adds the used ports, and lets each slice keep the logical switch that it has found."""
    called = {record["id"]: (record["spec"].get("ovn") or {}).get("switch") for record in store["slices"].values()}
    switches = {
        slice_id: switch | {"found_as": called.get(slice_id)} if switch.get("uuid") else switch
        for slice_id, switch in store["switches"].items()
    }
    return store | {"switches": switches, "used_ports": {}}
