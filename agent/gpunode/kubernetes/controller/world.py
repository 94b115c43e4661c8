"""All that the controller watches."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec

from gpunode.kubernetes import names, usage
from gpunode.kubernetes.api import CLAIM, CONFIG_MAP, POD, SHARE_POD, SLICE, Cluster, Object
from gpunode.kubernetes.cache import Cache
from gpunode.kubernetes.controller import views
from gpunode.kubernetes.controller.views import Card
from gpunode.kubernetes.usage import ClaimUsage


class World:
    def __init__(self, cluster: Cluster, namespace: str, on_change: Callable[[], None]) -> None:
        self.sharepods = Cache(cluster, SHARE_POD, views.sharepod, on_change)
        self.pods = Cache(cluster, POD, views.pod, on_change, labelSelector=views.ROLE_LABEL)
        self.claims = Cache(cluster, CLAIM, views.claim, on_change)
        self._slices = Cache(
            cluster, SLICE, views.cards, on_change, fieldSelector=f"spec.driver={names.DRIVER}"
        )
        self._reports = Cache(
            cluster, CONFIG_MAP, _report, on_change, namespace, labelSelector=usage.LABEL
        )
        self._decisive: list[Cache[Any]] = [self.sharepods, self.pods, self.claims, self._slices]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in (*self._decisive, self._reports):
                group.create_task(cache.run())

    @property
    def is_current(self) -> bool:
        return all(cache.is_current for cache in self._decisive)

    def cards(self) -> list[Card]:
        return [card for cards in self._slices.values() for card in cards]

    def usage(self) -> dict[str, ClaimUsage]:
        """By claim uid. What a silent node last said is unknown now."""
        oldest = time.monotonic() - usage.VALID_SECONDS
        fresh = (claims for seen, claims in self._reports.values() if seen >= oldest)
        return {uid: used for claims in fresh for uid, used in claims.items()}


def _report(item: Object) -> tuple[float, dict[str, ClaimUsage]]:
    try:
        report = msgspec.json.decode(item.get("data", {})[usage.KEY], type=usage.Report)
    except (KeyError, msgspec.DecodeError):
        return 0, {}
    return time.monotonic(), report.claims
