"""Random operations and restarts on real directory volumes, against a simple model."""

import asyncio
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from gpunode.config import Config, PoolConfig
from gpunode.errors import Error
from gpunode.store.store import Store
from gpunode.store.write import Write
from gpunode.volumes.manager import Volumes
from gpunode.volumes.models import ResizeRequest, VolumeRequest

CAPACITY = 10
WAITING = Write(wait=30)
ids, sizes = st.sampled_from("abc"), st.integers(1, 7)


@dataclass
class Expected:
    size: int
    first_size: int
    claims: set = field(default_factory=set)


class VolumeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.root = Path(self.folder.name)
        self.runner = asyncio.Runner()
        self.model = {}
        self.runner.run(self.start())

    async def start(self):
        self.store = Store(self.root / "store.db", self.root)
        config = Config(pools={"default": PoolConfig(kind="directory", capacity=CAPACITY)})
        self.volumes = Volumes(config, self.root / "pool", self.store)
        self.running = asyncio.create_task(self.volumes.run())
        await self.volumes.recovered.wait()

    async def stop(self):
        self.running.cancel()
        with suppress(asyncio.CancelledError):
            await self.running
        await self.store.close()

    def teardown(self):
        self.runner.run(self.stop())
        self.runner.close()
        self.folder.cleanup()

    def outcome(self, operation):
        try:
            self.runner.run(operation)
        except Error as refusal:
            return refusal.code
        return "ok"

    def free(self):
        return CAPACITY - sum(volume.size for volume in self.model.values())

    def resize(self, name, size, write):
        direction = "grow" if name not in self.model or size > self.model[name].size else "shrink"
        actual = self.outcome(self.volumes.resize(name, direction, ResizeRequest(to=size), write))
        if name not in self.model:
            assert actual == "not_found"
        elif size - self.model[name].size > self.free():
            assert actual == "no_capacity"
        else:
            assert actual == "ok"
            self.model[name].size = size

    @rule(name=ids, size=sizes)
    def create(self, name, size):
        actual = self.outcome(self.volumes.put(name, VolumeRequest(size=size), WAITING))
        if known := self.model.get(name):
            assert actual == ("ok" if size in (known.size, known.first_size) else "conflict")
        elif size > self.free():
            assert actual == "no_capacity"
        else:
            assert actual == "ok"
            self.model[name] = Expected(size, size)

    @rule(name=ids, size=sizes)
    def resize_and_wait(self, name, size):
        self.resize(name, size, WAITING)

    @rule(name=ids, size=sizes)
    def restart_in_the_middle_of_a_resize(self, name, size):
        self.resize(name, size, Write(wait=0))
        self.runner.run(self.stop())
        self.runner.run(self.start())
        self.resize(name, self.model[name].size if name in self.model else size, WAITING)

    @rule(wishes=st.dictionaries(ids, sizes, min_size=2))
    def race_to_grow(self, wishes):
        wishes = {
            n: size for n, size in wishes.items() if n in self.model and size > self.model[n].size
        }

        async def race():
            growing = (
                self.volumes.resize(n, "grow", ResizeRequest(to=s), WAITING)
                for n, s in wishes.items()
            )
            return await asyncio.gather(*growing, return_exceptions=True)

        results = dict(zip(wishes, self.runner.run(race()), strict=True))
        for name in [name for name in wishes if not isinstance(results[name], Exception)]:
            self.model[name].size = wishes.pop(name)
        assert all(size - self.model[name].size > self.free() for name, size in wishes.items())

    @rule(name=ids, claim=st.sampled_from("xy"))
    def claim(self, name, claim):
        actual = self.outcome(self.volumes.claim(name, claim, WAITING))
        if name not in self.model:
            assert actual == "not_found"
        elif self.model[name].claims - {claim}:
            assert actual == "in_use"
        else:
            assert actual == "ok"
            self.model[name].claims.add(claim)

    @rule(name=ids, claim=st.sampled_from("xy"))
    def unclaim(self, name, claim):
        assert self.outcome(self.volumes.unclaim(name, claim, WAITING)) == "ok"
        if name in self.model:
            self.model[name].claims.discard(claim)

    @rule(name=ids)
    def delete(self, name):
        is_claimed = name in self.model and self.model[name].claims
        assert self.outcome(self.volumes.delete(name, WAITING)) == (
            "in_use" if is_claimed else "ok"
        )
        if not is_claimed:
            self.model.pop(name, None)

    @invariant()
    def records_disk_and_pool_agree_with_the_model(self):
        actual = {
            v.id: (v.status.phase, v.status.size, set(v.status.claims)) for v in self.volumes.all()
        }
        assert actual == {name: ("ready", v.size, v.claims) for name, v in self.model.items()}
        assert set(os.listdir(self.root / "pool")) == {".gpunode-pool", *self.model}
        assert self.volumes.pools.all()[0].free == self.free() >= 0


TestVolumes = VolumeMachine.TestCase
TestVolumes.settings = settings(max_examples=15, stateful_step_count=30)
