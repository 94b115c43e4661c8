"""Makes each recorded share usable: its folder, the limiter, and what a container is given."""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpunode.conditions import Condition
from gpunode.driver import cdi
from gpunode.driver.catalog import CAPABILITIES, ENV, Catalog
from gpunode.driver.models import READ_ONLY, READ_WRITE, Mount
from gpunode.driver.volume import Assembled
from gpunode.errors import Error, explain
from gpunode.host.tasks import in_thread
from gpunode.layout import Layout
from gpunode.shares import limiter
from gpunode.shares.limiter import PRIVATE_NAMES, Limiter
from gpunode.shares.record import ShareRecord
from gpunode.shares.state import ShareFolder

_IN_CONTAINER = "/usr/local/gpunode"  # as in native/limiter


@dataclass(frozen=True)
class Delivered:
    """Without a `limiter`, the share's programs get the plain driver."""

    record: ShareRecord
    volume: Assembled
    folder: ShareFolder
    limiter: Limiter | None

    def host_env(self) -> dict[str, str]:
        ahead = [self.folder.state, self.limiter.backstop] if self.limiter else []
        return limiter.host_env(self.record, self.volume, *ahead)

    def container_edits(self, catalog: Catalog) -> cdi.Edits | None:
        """None while one of its GPUs is missing."""
        devices = [device for device in catalog.devices() if device.uuid in self.record.gpus]
        if len(devices) < len(self.record.gpus):
            return None
        mounts = catalog.mounts(CAPABILITIES) + catalog.loader_mounts()
        return cdi.Edits(
            env=ENV,
            nodes=catalog.shared_nodes(CAPABILITIES) + catalog.nodes_of(devices, CAPABILITIES),
            mounts=_limited(mounts, self.limiter, self.folder) if self.limiter else mounts,
        )


class Delivery:
    def __init__(self, layout: Layout, on_change: Callable[[], None]) -> None:
        self._layout = layout
        self._on_change = on_change
        self._working = asyncio.Lock()
        self._limiter: Limiter | None = None
        self._tested: Assembled | None = None
        self._has_swept = False
        self._test_failure: str | None = None
        self._faults: dict[str, str] = {}
        self.delivered: dict[str, Delivered] = {}

    def folder_of(self, share_id: str) -> ShareFolder:
        return ShareFolder(self._layout.shares / share_id)

    def conditions(self) -> list[Condition]:
        found = [
            Condition("share_failed", f"share {name}: {why}") for name, why in self._faults.items()
        ]
        if self._test_failure:
            detail = f"shares are only counted, as the limiter does not work: {self._test_failure}"
            found.append(Condition("limiter_failed", detail))
        return found

    def test_again(self) -> None:
        """A failure may have been the card's, or the moment's."""
        if self._test_failure:
            self._tested = None

    async def converge(
        self,
        records: Mapping[str, ShareRecord],
        volume: Assembled | None,
        *,
        enforces: bool,
        can_test_on: Callable[[str], bool],
    ) -> None:
        async with self._working:
            before = self.conditions()
            wanted = dict(records)
            if volume and enforces and volume != self._tested:
                gpus = [uuid for r in wanted.values() if not r.is_whole for uuid in r.gpus]
                if gpus:
                    await in_thread(self._test, volume, next(filter(can_test_on, gpus), None))
            if not enforces:
                self._limiter = self._tested = self._test_failure = None
            is_known = not enforces or volume == self._tested
            due = [
                record
                for record in wanted.values()
                if volume and (is_known or record.is_whole) and not self._is_current(record, volume)
            ]
            gone = (self.delivered.keys() | self._faults.keys()) - wanted.keys()
            if due or gone or not self._has_swept:
                self.delivered, self._faults = await in_thread(
                    self._apply, wanted, due, gone, volume
                )
            has_delivered = any(record.id in self.delivered for record in due)
            if has_delivered or gone or self.conditions() != before:
                self._on_change()

    def _is_current(self, record: ShareRecord, volume: Assembled) -> bool:
        last = self.delivered.get(record.id)
        expected = None if record.is_whole else self._limiter
        return bool(
            last and last.record is record and last.volume is volume and last.limiter is expected
        )

    def _test(self, volume: Assembled, gpu: str | None) -> None:
        """Blocks. With no card to run on, only an earlier pass can settle it."""
        try:
            found = limiter.install(self._layout.limiter, volume, self._layout.turns)
            if not found.pass_mark.exists():
                if gpu is None:
                    return
                found.test(gpu, self._layout.shares / ".self-test")
        except (Error, OSError) as error:
            self._limiter, self._test_failure = None, explain(error)
        else:
            self._limiter, self._test_failure = found, None
        self._tested = volume

    def _apply(
        self,
        wanted: dict[str, ShareRecord],
        due: list[ShareRecord],
        gone: set[str],
        volume: Assembled | None,
    ) -> tuple[dict[str, Delivered], dict[str, str]]:
        """Blocks."""
        delivered, faults = dict(self.delivered), {}
        if not self._has_swept and self._layout.shares.is_dir():
            gone = gone | set(os.listdir(self._layout.shares)) - wanted.keys()
        self._has_swept = True
        for share_id in gone:
            delivered.pop(share_id, None)
            with suppress(OSError):
                self.folder_of(share_id).retire()
        for record in due:
            assert volume
            folder, used = self.folder_of(record.id), None if record.is_whole else self._limiter
            try:
                # Processes from before enforcement was turned off still obey their folder.
                if used or folder.path.exists():
                    folder.provide(record, used.links() if used else {})
            except (OSError, ValueError) as error:
                faults[record.id] = f"cannot prepare {explain(error)}"
                delivered.pop(record.id, None)
            else:
                delivered[record.id] = Delivered(record, volume, folder, used)
        return delivered, faults


def _limited(mounts: list[Mount], used: Limiter, folder: ShareFolder) -> list[Mount]:
    """Puts the limiter wherever the real library would be, so that no search path can miss it."""
    shims = {used.real(library): str(used.shim(library)) for library in PRIVATE_NAMES}
    result = []
    for mount in mounts:
        source = Path(mount.host_path)
        result.append(
            Mount(shims.get(source, mount.host_path), mount.container_path, mount.options)
        )
        result += [
            Mount(shim, f"{mount.container_path}/{real.relative_to(source)}", READ_ONLY)
            for real, shim in shims.items()
            if source in real.parents
        ]
    return [
        *result,
        *(
            Mount(str(used.real(library)), f"{_IN_CONTAINER}/driver/{private}", READ_ONLY)
            for library, private in PRIVATE_NAMES.items()
        ),
        Mount(str(used.turns), f"{_IN_CONTAINER}/turns", READ_ONLY),
        Mount(str(folder.state), f"{_IN_CONTAINER}/share", READ_ONLY),
        Mount(str(folder.ledger), f"{_IN_CONTAINER}/share/ledger", READ_WRITE),
    ]
