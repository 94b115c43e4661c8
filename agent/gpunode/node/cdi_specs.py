"""Keeps the node's CDI specs in the folder that container engines read."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpunode.conditions import Condition
from gpunode.config import CdiConfig, Config
from gpunode.driver import cdi
from gpunode.driver.catalog import Catalog
from gpunode.driver.manager import DriverManager
from gpunode.driver.models import Mount
from gpunode.errors import explain
from gpunode.host.files import write_if_changed
from gpunode.host.tasks import in_thread
from gpunode.layout import Layout
from gpunode.store.store import Store
from gpunode.volumes.manager import Volumes

_GPU, _VOLUME, _NVIDIA = "gpunode.io/gpu", "gpunode.io/volume", "nvidia.com/gpu"
_FILES = {
    _GPU: "gpunode.io-gpu.json",
    _VOLUME: "gpunode.io-volume.json",
    _NVIDIA: "gpunode.io-as-nvidia.json",
}
_NVIDIA_KIND = re.compile(rb"""["']?kind["']?\s*:\s*["']?nvidia\.com/gpu(?![\w.-])""")
_CHECK_SECONDS = 30  # for a spec that someone removed, or another program's that appeared


class CdiSpecs:
    def __init__(
        self, config: Config, layout: Layout, store: Store, driver: DriverManager, volumes: Volumes
    ) -> None:
        self._config = config.cdi
        self._layout = layout
        self._store = store
        self._driver = driver
        self._volumes = volumes
        self._writing = asyncio.Lock()
        self._written: tuple[CdiConfig, Catalog | None, dict[str, str] | None] | None = None
        self.conditions: list[Condition] = []
        self.published = asyncio.Event()

    def reconfigure(self, config: Config) -> None:
        self._config = config.cdi

    async def run(self) -> None:
        await self._driver.assembled.wait()
        await self._volumes.recovered.wait()
        while True:
            seen = self._store.revision.value
            await self.publish()
            self.published.set()
            await self._store.revision.wait_past(seen, _CHECK_SECONDS)
            if self._store.revision.value == seen:
                self._written = None

    async def publish(self) -> None:
        """Whoever was just given a device can call this, to be sure that its name resolves."""
        async with self._writing:
            paths = self._volumes.usable_paths() if self._store.readable else None
            wanted = (self._config, self._driver.catalog, paths)
            if not self._driver.assembled.is_set() or (
                wanted == self._written and not self.conditions
            ):
                return
            conditions = await in_thread(self._write, *wanted)
            self._written = wanted
            if conditions != self.conditions:
                self.conditions = conditions
                self._store.revision.advance()

    def _write(
        self, config: CdiConfig, catalog: Catalog | None, paths: dict[str, str] | None
    ) -> list[Condition]:
        """Blocks. Where the volumes are unknown, their spec stays as it is."""
        folder, conditions = config.directory or self._layout.cdi, []
        specs = {_GPU: cdi.gpu_spec(_GPU, catalog) if catalog else None, _NVIDIA: None}
        if paths is not None:
            specs[_VOLUME] = cdi.render(
                _VOLUME, {name: _volume(name, p) for name, p in paths.items()}
            )
        if config.nvidia_kind and (rival := _rival([folder, self._layout.static_cdi])):
            detail = (
                f"{rival} already offers {_NVIDIA}, so the agent does not; remove one of the two"
            )
            conditions.append(Condition("cdi_clash", detail))
        elif config.nvidia_kind and catalog:
            specs[_NVIDIA] = cdi.gpu_spec(_NVIDIA, catalog)
        for kind, spec in specs.items():
            try:
                if spec:
                    write_if_changed(folder / _FILES[kind], spec, durable=False)
                else:
                    (folder / _FILES[kind]).unlink(missing_ok=True)
            except OSError as error:
                conditions.append(Condition("cdi_unwritable", f"cannot write {explain(error)}"))
        return conditions


def _volume(volume_id: str, path: str) -> cdi.Edits:
    return cdi.Edits(
        mounts=[Mount(path, f"/volumes/{volume_id}", ["rw", "nosuid", "nodev", "bind"])]
    )


def _rival(folders: Sequence[Path]) -> Path | None:
    """Two specs for one name cancel each other, or the later silently wins."""
    for path in sorted(path for folder in folders for path in folder.glob("*")):
        if path.suffix in (".json", ".yaml") and path.name not in _FILES.values():
            with suppress(OSError):
                if _NVIDIA_KIND.search(path.read_bytes()):
                    return path
    return None
