"""The node's physical NICs and bonds, read over netlink."""

import asyncio
from collections import defaultdict

from pyroute2 import AsyncIPRoute, NetlinkError

from gpunode.conditions import Condition
from gpunode.errors import explain
from gpunode.network.models import Nic
from gpunode.store.revision import Revision

_INTERVAL_SECONDS = 10


class Nics:
    def __init__(self, revision: Revision) -> None:
        self._revision = revision
        self.nics: list[Nic] = []
        self.conditions: list[Condition] = []
        self.discovered = asyncio.Event()

    async def run(self) -> None:
        while True:
            try:
                nics, conditions = await _read_nics(), []
            except (OSError, NetlinkError) as error:
                nics, conditions = [], [Condition("nics_unreadable", f"netlink: {explain(error)}")]
            if (nics, conditions) != (self.nics, self.conditions):
                self.nics, self.conditions = nics, conditions
                self._revision.advance()
            self.discovered.set()
            await asyncio.sleep(_INTERVAL_SECONDS)


async def _read_nics() -> list[Nic]:
    async with AsyncIPRoute() as netlink:
        addresses = defaultdict(list)
        async for address in await netlink.addr("dump"):
            addresses[address["index"]].append(f"{address.get('address')}/{address['prefixlen']}")
        return [
            Nic(
                name=link.get("ifname"),
                mac=link.get("address"),
                state=link.get("operstate").lower(),
                mtu=link.get("mtu"),
                addresses=sorted(addresses[link["index"]]),
            )
            async for link in await netlink.link("dump")
            if link.get("ifname") != "lo" and link.get(("linkinfo", "kind")) in (None, "bond")
        ]
