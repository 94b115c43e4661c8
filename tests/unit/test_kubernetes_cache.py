"""The orders of answers and events that a real API server gives only by chance."""

import asyncio

import pytest

from gpunode.kubernetes.api import POD, KubeError
from gpunode.kubernetes.cache import Cache


def pod(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


class Server:
    """Its lists and watches say what the test puts in their queues."""

    def __init__(self):
        self.lists, self.events, self.changed = asyncio.Queue(), asyncio.Queue(), asyncio.Event()
        self.asked_for_list = asyncio.Event()
        self.cache = Cache(self, POD, lambda item: item["metadata"], self.changed.set)

    async def pages(self, *_):
        self.asked_for_list.set()
        yield await self.lists.get()

    async def watch(self, *_):
        while not isinstance(event := await self.events.get(), KubeError):
            yield event
        raise event

    async def send(self, queue, message):
        self.changed.clear()
        self.asked_for_list.clear()
        queue.put_nowait(message)
        await self.changed.wait()
        return {found["name"]: int(found["resourceVersion"]) for found in self.cache.values()}

    async def list(self, version, *items):
        await self.asked_for_list.wait()
        return await self.send(self.lists, pod("", version) | {"items": items})


@pytest.fixture
async def server():
    made = Server()
    running = asyncio.create_task(made.cache.run())
    await made.list(10, pod("a", 5))
    yield made
    running.cancel()


async def test_a_write_counts_at_once_and_no_older_event_undoes_it(server):
    server.cache.note(pod("a", 13))
    assert await server.send(server.events, ("DELETED", pod("a", 11))) == {"a": 13}
    assert await server.send(server.events, ("DELETED", pod("a", 14))) == {}
    server.cache.note(pod("a", 13))  # an answer that was slower than the watch
    assert server.cache.values() == []


async def test_an_expired_watch_is_followed_by_a_list_that_keeps_newer_writes(server):
    server.events.put_nowait(KubeError("too old", 410))
    await server.asked_for_list.wait()
    assert not server.cache.is_current
    server.cache.note(pod("new", 21))
    assert await server.list(20, pod("b", 15)) == {"b": 15, "new": 21}
    assert server.cache.is_current


async def test_after_a_write_with_no_answer_nothing_is_current_until_a_new_list(server):
    with pytest.raises(KubeError), server.cache.writing():
        raise KubeError("timed out")
    assert not server.cache.is_current
    assert await server.list(20, pod("made", 15)) == {"made": 15}
    assert server.cache.is_current
