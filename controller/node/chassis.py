"""A node's part in OVN: the fence first, then the mappings that send its switches through our bridge."""

from collections.abc import Mapping

from pqslice.common.errors import PqsliceError
from pqslice.controller.protocol import Trouble
from pqslice.ovs.bridge import Bridge
from pqslice.ovs.nftables import Rules
from pqslice.ovs.ovn import fence
from pqslice.ovs.ovn.fence import Fence
from pqslice.ovs.ovn.settings import ChassisSettings


class Chassis:
    def __init__(self, node: str, bridge: Bridge) -> None:
        self._node, self._bridge = node, bridge
        self.fence = Rules(*fence.TABLES)
        self._was_fenced = False
        self.trouble: Trouble | None = None  # what keeps its OVN slices from being up
        self.devices: list[str] = []

    @property
    def settings(self) -> ChassisSettings:
        return ChassisSettings(self._bridge.labels)

    async def apply(self, wanted: Fence | None, links: Mapping[str, int], in_hardware: bool) -> None:
        settings, self.trouble = self.settings, None
        if wanted is None:
            changes = settings.mapping_changes(None)
            await self._bridge.set_labels(changes)
            if changes or self._was_fenced:
                await self.fence.replace()
            self._was_fenced, self.devices = False, []
            return
        overlay = settings.overlay(self._bridge.ports, self._bridge.datapath == "netdev", in_hardware)
        self._was_fenced = True
        self.devices = sorted(overlay.devices.intersection(links))
        try:
            # By index too, since a device that was made anew has lost its chain.
            if not self.fence.stand_for(inputs := (wanted, overlay.ports, [links[name] for name in self.devices])):
                await self.fence.replace(fence.chains(wanted, overlay.ports, self.devices), inputs)
            no_rule = overlay.unfenceable
        except PqsliceError as error:
            no_rule = str(error)
        # Without the mapping OVN would use Geneve for everything, so it goes in whatever else is wrong.
        await self._bridge.set_labels(settings.mapping_changes(self._node))
        if no_rule and (overlay.exists or not settings.get("ovn-transport-zones")):
            self.trouble = Trouble(code="ovn_overlay", message=f"nothing can stop OVN's overlay here: {no_rule}"[:2000])
        elif (theirs := self._bridge.datapath_of(settings.bridge)) not in (None, self._bridge.datapath):
            differs = f"{settings.bridge} is on the {theirs} datapath, and the slices are on {self._bridge.datapath}"
            self.trouble = Trouble(code="ovn_datapath", message=differs)
