"""Which changes to our tables count as damage, with the kernel's own nftables."""

import asyncio

import pytest
from support.fabric import unique_name

from pqslice.common.namespaces import run_in
from pqslice.lab.system import System
from pqslice.ovs import shield
from pqslice.ovs.nftables import Rules

pytestmark = pytest.mark.system

CHAIN = f"{shield.PORTS} tenants0"
DAMAGE = {
    "no table": f"nft delete table {shield.PORTS}",
    "dormant table": f"nft 'add table {shield.PORTS} {{ flags dormant; }}'",
    "no chain": f"nft delete chain {CHAIN}",
    "open policy": f"nft 'add chain {CHAIN} {{ policy accept; }}'",
    "a rule that accepts": f"nft add rule {CHAIN} accept",
}
HARMLESS = {
    "another table": "nft add table netdev theirs",
    "a port is deleted": "ip link delete p0",
    "a port is made anew": "ip link delete p0 && ip link add p0 type veth peer q0",
}


def is_noticed(change, count):
    system, ports = System(unique_name()), [f"p{number}" for number in range(count)]

    async def around_it():
        rules = Rules(*shield.TABLES)
        await rules.replace(shield.drop_at_ingress(ports), ports)
        assert not await rules.were_changed()
        system.run("node", "sh", "-c", change)
        noticed = await rules.were_changed()
        assert rules.stand_for(ports) != noticed
        return noticed

    system.add_place("node")
    try:
        system.ip("node", [f"link add {port} type veth peer q{port[1:]}" for port in ports])
        return run_in(system.namespace("node"), lambda: asyncio.run(around_it()))
    finally:
        system.remove_places(["node"])


# nft prints one device and several in different ways, and a chain may go with its last.
@pytest.mark.parametrize("ports", [1, 3])
@pytest.mark.parametrize("change", [*DAMAGE, *HARMLESS])
def test_only_damage_to_the_shield_is_noticed(change, ports):
    assert is_noticed((DAMAGE | HARMLESS)[change], ports) == (change in DAMAGE)


def test_one_lost_chain_of_several_is_noticed():
    assert is_noticed(
        f"nft delete chain {shield.PORTS} tenants{shield.DEVICES_PER_CHAIN}", shield.DEVICES_PER_CHAIN + 2
    )
