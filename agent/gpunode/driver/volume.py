"""Keeps a volume for the loaded driver's version."""

import asyncio
from pathlib import Path

import structlog
from msgspec.structs import replace

from gpunode.conditions import Condition
from gpunode.config import HostConfig
from gpunode.driver.assembly import assemble, list_files
from gpunode.driver.models import Driver
from gpunode.driver.survey import survey
from gpunode.errors import explain
from gpunode.gpus.inventory import Inventory
from gpunode.host.driver_root import DriverRoot, loaded_module_version
from gpunode.host.tasks import in_thread
from gpunode.store.revision import Revision

log = structlog.get_logger()

_RETRY_SECONDS = 10


class DriverVolume:
    def __init__(
        self, host: HostConfig, folder: Path, inventory: Inventory, revision: Revision
    ) -> None:
        self._host = host
        self._folder = folder
        self._inventory = inventory
        self._revision = revision
        self._built = Driver()
        self.conditions: list[Condition] = []
        self.assembled = asyncio.Event()

    def describe(self) -> Driver:
        return replace(
            self._built,
            version=self._built.version or self._inventory.driver_version,
            cuda_version=self._inventory.cuda_version,
            info_file=str(self._inventory.discovery.info_path),
        )

    async def run(self) -> None:
        await self._inventory.discovered.wait()
        while True:
            seen = self._revision.value
            await self._converge()
            self.assembled.set()
            await self._revision.wait_past(seen, _RETRY_SECONDS)

    async def _converge(self) -> None:
        version = loaded_module_version(self._host.proc)
        if version is None and self._inventory.sampled_at:
            version = self._inventory.driver_version
        if version is None or (version == self._built.version and not self.conditions):
            return
        built, conditions = self._built, []
        try:
            built = await in_thread(self._build, version)
        except OSError as error:
            conditions = [Condition("driver_volume_failed", f"cannot assemble {explain(error)}")]
        if (built, conditions) != (self._built, self.conditions):
            self._built, self.conditions = built, conditions
            self._revision.advance()
            log.info("driver volume assembled", path=built.host_path, files=len(built.files))

    def _build(self, version: str) -> Driver:
        volume = self._folder / version
        found = survey(DriverRoot(self._host.driver_root), version)
        skipped = found.skipped + assemble(volume, found)
        return Driver(
            version=version, host_path=str(volume), files=list_files(volume), skipped=skipped
        )
