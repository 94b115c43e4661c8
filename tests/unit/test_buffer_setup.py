"""Which failures to make a buffer's volume send it back to the queue."""

import asyncio
import os

import pytest

from gpunode.buffers.manager import Buffers
from gpunode.buffers.models import BufferRequest
from gpunode.config import BuffersConfig, Config, PoolConfig
from gpunode.layout import Layout
from gpunode.store.store import Store
from gpunode.store.write import Write
from gpunode.units import MAX_SIZE
from gpunode.volumes.backends.directory import Directory
from gpunode.volumes.backends.image import Image
from gpunode.volumes.manager import Volumes
from gpunode.volumes.models import VolumeRequest

CONFIG = Config(
    pools={"default": PoolConfig(kind="directory", capacity=10)},
    buffers=BuffersConfig(allow_root=True),
)
REQUEST = BufferRequest(size=6, uid=os.getuid(), gid=os.getgid())


@pytest.fixture
async def node(tmp_path):
    layout = Layout(tmp_path)
    for folder in (layout.state, layout.run):
        folder.mkdir(parents=True)
    store = Store(layout.store, layout.run)
    volumes = Volumes(CONFIG, layout.default_pool, store)
    buffers = Buffers(CONFIG, layout, store, volumes)
    parts = [asyncio.create_task(part.run()) for part in (volumes, buffers)]
    await buffers.recovered.wait()
    yield volumes, buffers
    for part in parts:
        part.cancel()
    await asyncio.gather(*parts, return_exceptions=True)
    await store.close()


async def test_a_disk_that_is_really_full_fails_the_buffer(node, monkeypatch):
    _, buffers = node
    monkeypatch.setattr(Directory, "create", lambda self: Image.require_disk_space(self, MAX_SIZE))
    buffer, _ = await buffers.put("job", REQUEST, Write(wait=5))
    assert buffer.status.phase == "failed"
    assert "the disk under" in buffer.status.error.detail


async def test_a_buffer_whose_room_was_just_taken_waits_again(node, monkeypatch):
    volumes, buffers = node
    put, refused = volumes.put, asyncio.Event()

    async def put_after_a_rival(*arguments):
        monkeypatch.undo()
        await put("rival", VolumeRequest(size=6), Write(wait=5))
        try:
            return await put(*arguments)
        finally:
            refused.set()

    monkeypatch.setattr(volumes, "put", put_after_a_rival)
    await buffers.put("job", REQUEST, Write())
    await refused.wait()
    await volumes.delete("rival", Write(wait=5))
    buffer, _ = await buffers.put("job", REQUEST, Write(wait=5))
    assert buffer.status.phase == "staged-in"
