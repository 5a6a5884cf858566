"""The cached list of interfaces, which is updated one interface at a time, against a fresh listing."""

import asyncio
import dataclasses
import json
import random
import subprocess

import pytest

from pqslice.common.errors import PqsliceError
from pqslice.common.namespaces import run_in_namespace
from pqslice.dpu.host.links import InterfaceGone, Links
from pqslice.dpu.host.tc_filters import Purpose, TcFilters, redirect_filter

pytestmark = pytest.mark.system

NAMES = [f"d{number}" for number in range(6)]


def random_command(dice):
    """Many of these fail, because the device is missing or of the wrong kind."""
    one, other = dice.sample(NAMES, 2)
    return dice.choice(
        [
            *[f"link add {one} type veth peer name {other}"] * 2,
            f"link add {one} type bridge",
            f"link delete {one}",
            f"link set {one} name {other}",
            *[f"link set {one} master {other}"] * 3,
            f"link set {one} nomaster",
            f"link set {one} {dice.choice(['up', 'down'])}",
            f"link set {one} mtu {dice.choice([1300, 1400])}",
            f"link set {one} promisc {dice.choice(['on', 'off'])}",
            f"address add 10.0.{dice.randrange(3)}.1/24 dev {one} metric {dice.choice([0, 7472])}",
            f"address flush dev {one}",
        ]
    )


def ip(commands):
    subprocess.run(["ip", "-force", "-batch", "-"], input="\n".join(commands), text=True, capture_output=True)


def without_carriers(links):
    """The kernel announces a change of carrier up to a second late."""
    return {name: dataclasses.replace(link, has_carrier=False) for name, link in links.items()}


def test_the_cache_equals_a_fresh_listing_after_any_changes():
    async def scenario():
        dice = random.Random(0)
        async with Links.open() as cached:
            for _ in range(80):
                ip([random_command(dice) for _ in range(dice.randint(1, 4))])
                async with Links.open() as fresh:
                    assert without_carriers(await cached.list_links()) == without_carriers(await fresh.list_links())

    run_in_namespace(None, lambda: asyncio.run(scenario()))


def test_interfaces_are_read_as_iproute2_reads_them():
    async def scenario():
        dice = random.Random(1)
        ip([random_command(dice) for _ in range(60)])
        ip([f"link add many{number} type veth peer name other{number}" for number in range(100)])
        async with Links.open() as links:
            ours = await links.list_links()
        theirs = json.loads(subprocess.check_output(["ip", "-json", "-details", "link"]))
        assert list(ours) == [entry["ifname"] for entry in theirs]
        names = {link.index: name for name, link in ours.items()}
        for link, entry in zip(ours.values(), theirs, strict=True):
            assert (link.index, link.mtu, link.mac) == (entry["ifindex"], entry["mtu"], entry["address"])
            assert (link.up, link.is_promiscuous) == ("UP" in entry["flags"], "PROMISC" in entry["flags"])
            assert link.kind == entry.get("linkinfo", {}).get("info_kind", "")
            assert link.master == entry.get("master", "")
            assert names.get(link.peer) == entry.get("link")

    run_in_namespace(None, lambda: asyncio.run(scenario()))


def test_a_refused_change_has_the_kernels_explanation():
    async def scenario():
        ip(["link add one type veth peer name two"])
        async with Links.open() as links:
            link = (await links.list_links())["one"]
            with pytest.raises(PqsliceError, match="cannot give one an MTU of 99999: mtu greater than device maximum"):
                await links.configure(link, up=True, mtu=99999)
            ip(["link delete one"])
            with pytest.raises(InterfaceGone):
                await links.configure(link, up=True)

    run_in_namespace(None, lambda: asyncio.run(scenario()))


def test_a_new_interface_does_not_make_it_read_the_others_again():
    async def scenario():
        async with Links.open() as links:
            before = await links.list_links()
            ip(["link add one up type veth peer name two", "link set two up"])
            after = await links.list_links()
        assert after["one"].up and after["lo"] is before["lo"]

    run_in_namespace(None, lambda: asyncio.run(scenario()))


def test_a_device_that_is_deleted_during_a_read_back_has_not_lost_its_filter():
    async def scenario():
        ip(["link add deleted type veth peer name peer", "link add stripped type bridge"])
        filters = TcFilters(Purpose.MIRROR)
        async with Links.open() as links:
            listed = await links.list_links()
        redirect = [redirect_filter(listed["lo"])]
        assert not await filters.apply_per_device({"deleted": redirect, "stripped": redirect}, listed)
        ip(["link delete deleted"])
        subprocess.run(["tc", "qdisc", "delete", "dev", "stripped", "clsact"], check=True)
        assert await filters.read_back(listed) == 1

    run_in_namespace(None, lambda: asyncio.run(scenario()))
