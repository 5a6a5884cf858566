"""Which changes to pqslice's nftables tables count as drift, tested against the real kernel."""

import asyncio

import pytest
from support.fabric import unique_name

from pqslice.common.namespaces import run_in_namespace
from pqslice.dpu.host import host_filters
from pqslice.dpu.host.nftables import NftablesTables
from pqslice.lab.system import LabHost

pytestmark = pytest.mark.system

TABLE = host_filters.IP_TABLE
CHAIN = f"{TABLE} tenants"
DRIFT = {
    "no table": f"nft delete table {TABLE}",
    "dormant table": f"nft 'add table {TABLE} {{ flags dormant; }}'",
    "no chain": f"nft 'flush chain {CHAIN}; delete chain {CHAIN}'",
    "no rule": f"nft flush chain {CHAIN}",
    "a rule that accepts": f"nft insert rule {CHAIN} accept",
    "no table for ARP": f"nft delete table {host_filters.ARP_TABLE}",
}
HARMLESS = {
    "another table": "nft add table netdev theirs",
    "a port is deleted": "ip link delete p0",
    "a port is recreated": "ip link delete p0 && ip link add p0 type veth peer q0",
}


@pytest.mark.parametrize("change", [*DRIFT, *HARMLESS])
@pytest.mark.parametrize("was_checked_before", [False, True])
def test_only_drift_in_our_tables_is_detected_and_repaired(change, was_checked_before):
    system = LabHost(unique_name())
    lines = host_filters.tenant_port_nftables_commands(["p0", "p1"])

    async def change_and_repair():
        rules = NftablesTables(*host_filters.TABLES)
        await rules.replace(lines)
        before = system.run("node", "nft", "list", "ruleset")
        if was_checked_before:
            assert not await rules.has_drifted()
        system.run("node", "sh", "-c", (DRIFT | HARMLESS)[change])
        assert await rules.has_drifted() == (change in DRIFT)
        await rules.replace(lines)
        assert before in system.run("node", "nft", "list", "ruleset")

    system.add_place("node")
    try:
        system.ip("node", ["link add p0 type veth peer q0"])
        run_in_namespace(system.namespace("node"), lambda: asyncio.run(change_and_repair()))
    finally:
        system.remove_places(["node"])
