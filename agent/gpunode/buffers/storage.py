"""The volumes behind buffers, and the links by which jobs find them. All can be repeated."""

import asyncio
from pathlib import Path
from weakref import WeakValueDictionary

from gpunode.buffers.models import BufferSpec, NewPersistent
from gpunode.buffers.record import CLAIM, BufferRecord, persistent_volume
from gpunode.buffers.records import Records
from gpunode.errors import Conflict, Forbidden, InUse, NotFound, Unavailable
from gpunode.host.files import replace_link, sync_filesystem
from gpunode.host.tasks import in_thread
from gpunode.layout import Layout
from gpunode.store.write import Write
from gpunode.units import format_size
from gpunode.volumes.manager import Volumes
from gpunode.volumes.models import Volume, VolumeRequest

_PATIENT = Write(wait=10**9)  # each step has its own deadline


class Storage:
    def __init__(self, layout: Layout, records: Records, volumes: Volumes) -> None:
        self._layout = layout
        self._records = records
        self._volumes = volumes
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_persistent(self, spec: BufferSpec) -> None:
        """What `set_up` would refuse, as things stand."""
        coming = {
            new.name
            for other in (spec, *(r.spec for r in self._records.values() if not r.is_set_up))
            for new in other.create_persistent
            if other.uid == spec.uid
        }
        for new in spec.create_persistent:
            self._is_made(new, spec.uid)
        for name in spec.destroy_persistent:
            self._owned(name, spec.uid)
        for name in spec.persistent:
            if self._owned(name, spec.uid) is None and name not in coming:
                raise _no_such_persistent(name)

    async def set_up(self, record: BufferRecord) -> None:
        spec = record.spec
        if not record.is_set_up:
            for name in spec.destroy_persistent:
                await self._destroy(name, spec.uid)
            for new in spec.create_persistent:
                async with self._lock(new.name):
                    if not self._is_made(new, spec.uid):
                        await self._make(persistent_volume(new.name), new.size, new.pool, spec)
        for name in spec.persistent:
            async with self._lock(name):
                if self._owned(name, spec.uid) is None:
                    raise _no_such_persistent(name)
                await self._volumes.claim(persistent_volume(name), CLAIM, _PATIENT)
        if record.volume_id and spec.size:
            await self._make(record.volume_id, spec.size, spec.pool, spec)
            await self._volumes.claim(record.volume_id, CLAIM, _PATIENT)

    def require_usable(self, record: BufferRecord) -> dict[Path, Path]:
        """The data folder behind each of the job's links."""
        folders = {}
        for link, volume_id in self._links(record).items():
            volume = self._volumes.find(volume_id)
            if volume is None or volume.spec.uid != record.spec.uid:
                raise Unavailable(f"its volume {volume_id} is gone")
            if not self._volumes.is_usable(volume_id):
                cause = f": {volume.status.error.detail}" if volume.status.error else ""
                raise Unavailable(f"its volume {volume_id} is {volume.status.phase}{cause}")
            folders[link] = Path(volume.status.path)
        return folders

    async def link(self, record: BufferRecord) -> None:
        """A link leads to the folder above the data, so the job's path does not end in a link."""
        for link, folder in self.require_usable(record).items():
            await in_thread(replace_link, link, str(folder.parent))

    async def sync(self, record: BufferRecord) -> None:
        for folder in self.require_usable(record).values():
            await in_thread(sync_filesystem, folder)

    async def tear_down(self, record: BufferRecord) -> None:
        if record.volume_id:
            await self._volumes.unclaim(record.volume_id, CLAIM, _PATIENT)
            await self._volumes.delete(record.volume_id, _PATIENT)
            await in_thread((self._layout.buffers / record.id).unlink, missing_ok=True)
        for name in record.spec.persistent:
            async with self._lock(name):
                if not self._attached_by(name):
                    await self._volumes.unclaim(persistent_volume(name), CLAIM, _PATIENT)
                    await in_thread(
                        (self._layout.persistent_buffers / name).unlink, missing_ok=True
                    )
        await in_thread(self.transfer_lock(record).unlink, missing_ok=True)

    def counted_room(self, record: BufferRecord) -> int | None:
        """The size of the job's volumes together, unless their pools enforce it themselves."""
        volumes = [v for name in self._links(record).values() if (v := self._volumes.find(name))]
        if all(volume.status.enforced for volume in volumes):
            return None
        return sum(volume.spec.size for volume in volumes)

    def transfer_lock(self, record: BufferRecord) -> Path:
        return self._layout.transfer_locks / record.nonce

    async def _make(self, volume_id: str, size: int, pool: str | None, spec: BufferSpec) -> None:
        if (volume := self._volumes.find(volume_id)) is None or volume.status.size is None:
            request = VolumeRequest(size=size, pool=pool, uid=spec.uid, gid=spec.gid)
            await self._volumes.put(volume_id, request, _PATIENT)

    async def _destroy(self, name: str, uid: int) -> None:
        async with self._lock(name):
            if self._owned(name, uid):
                if users := self._attached_by(name):
                    raise InUse(f"the persistent buffer {name} is in use by buffer {users[0]}")
                await self._volumes.delete(persistent_volume(name), _PATIENT)

    def _is_made(self, new: NewPersistent, uid: int) -> bool:
        if (volume := self._owned(new.name, uid)) is None:
            return False
        if volume.spec.pool != new.pool or volume.spec.size < new.size:
            raise Conflict(
                f"the persistent buffer {new.name} exists, with {format_size(volume.spec.size)} "
                f"in pool {volume.spec.pool}; destroy it first, or choose another name"
            )
        return volume.status.size is not None

    def _owned(self, name: str, uid: int) -> Volume | None:
        volume = self._volumes.find(persistent_volume(name))
        if volume and volume.spec.uid != uid:
            raise Forbidden(f"the persistent buffer {name} belongs to another user")
        return volume

    def _attached_by(self, name: str) -> list[str]:
        return [
            record.id
            for record in self._records.values()
            if name in record.spec.persistent
            and record.phase not in ("pending", "teardown")
            and not (record.error and record.error.step == "setup")
        ]

    def _links(self, record: BufferRecord) -> dict[Path, str]:
        own = {self._layout.buffers / record.id: record.volume_id} if record.volume_id else {}
        return own | {
            self._layout.persistent_buffers / name: persistent_volume(name)
            for name in record.spec.persistent
        }

    def _lock(self, name: str) -> asyncio.Lock:
        """All jobs share one claim on a persistent buffer, so its first and last take turns."""
        return self._locks.setdefault(name, asyncio.Lock())


def _no_such_persistent(name: str) -> NotFound:
    return NotFound(f"there is no persistent buffer {name} on this node; see create_persistent")
