"""Works through an order: decides what each pair is, and spreads its files over threads."""

import os
import stat
from collections.abc import Callable
from functools import partial

from gpunode.buffers.transfer import paths, plan
from gpunode.buffers.transfer.crew import Crew
from gpunode.buffers.transfer.landing import Landing
from gpunode.buffers.transfer.local import Copier
from gpunode.buffers.transfer.order import Order
from gpunode.buffers.transfer.plan import Pair
from gpunode.buffers.transfer.tally import Tally
from gpunode.buffers.transfer.walk import Batch, F, Folder, Mirror, walk
from gpunode.errors import Error, NotFound

_THREADS = 4
_BATCH_FILES = 128
_MAX_UNORDERED = 1024


class Engine:
    def __init__(self, order: Order, tally: Tally) -> None:
        """Runs as the agent's user, and touches none of the job's paths."""
        self._order, self._tally = order, tally
        self._landing = Landing(order.lock)
        self._copier = Copier(self._landing, tally, stamps=order.direction == "in")
        self._crew = Crew(_THREADS, tally)
        self._under_way: set[str] = set()

    def copy(self) -> None:
        for pair in plan.pairs(self._order, self._tally):
            with self._tally.recording(pair.written):
                self._start(pair)
        self._settle()
        with self._tally.recording():
            self._tally.check()
            self._landing.sync()
        self._tally.finish()

    def count(self) -> None:
        """A pass of its own, because the copy lists no further ahead than it has to."""
        counted = Tally(carry_on=True)

        def add(_: object, batch: Batch) -> None:
            size = sum(found.st_size for _, found in batch if stat.S_ISREG(found.st_mode))
            counted.add(skipped=size, files=len(batch))

        for pair in plan.pairs(self._order, counted):
            with counted.recording(), plan.named_source(pair.source, pair.type) as (source, found):
                if stat.S_ISDIR(found.st_mode):
                    walk(Folder(source), counted, add, _BATCH_FILES)
                else:
                    add(None, [(source.name, found)])
        totals = counted.progress()
        self._tally.set_totals(totals.bytes, totals.files)

    def _start(self, pair: Pair) -> None:
        with plan.named_source(pair.source, pair.type) as (source, found):
            if stat.S_ISDIR(found.st_mode):
                self._settle()
                with plan.named_target(pair.destination) as target:
                    top = Mirror(source, target, self._landing)
                self._spread(top, self._copy_entry, self._crew, _BATCH_FILES)
            else:
                pair = pair._replace(destination=plan.file_destination(pair))
                self._submit(self._crew, self._copy_file, pair)

    def _submit(self, crew: Crew, copy: Callable[[Pair], None], pair: Pair) -> None:
        """Single files go side by side, yet of two with one destination the later must win."""
        if pair.destination in self._under_way or len(self._under_way) >= _MAX_UNORDERED:
            self._settle()
        self._under_way.add(pair.destination)
        crew.submit(partial(copy, pair), pair.written)

    def _settle(self) -> None:
        self._crew.wait()
        self._under_way.clear()

    def _spread(
        self, top: F, copy: Callable[[F, str, os.stat_result], None], crew: Crew, batch_files: int
    ) -> None:
        def work(folder: F, batch: Batch) -> None:
            try:
                for name, found in batch:
                    self._tally.check()
                    try:
                        copy(folder, name, found)
                    except Error as error:
                        # A file that was deleted since the listing is no longer part of the source.
                        if not isinstance(error, NotFound) or paths.look(folder.descriptor, name):
                            self._tally.fail(error)
            finally:
                folder.release()

        def take(folder: F, batch: Batch) -> None:
            folder.hold()
            crew.submit(partial(work, folder, batch))

        walk(top, self._tally, take, batch_files)
        self._settle()

    def _copy_entry(self, folder: Mirror, name: str, found: os.stat_result) -> None:
        source, target = folder.place(name), folder.target(name)
        self._copier.copy(source, found, target, is_new=folder.is_new, sync=not folder.is_watched)

    def _copy_file(self, pair: Pair) -> None:
        self._tally.check()
        with (
            plan.named_source(pair.source, "file") as (source, found),
            plan.named_target(pair.destination) as target,
        ):
            is_watched = self._landing.watch(target.folder, target.path)
            self._copier.copy(source, found, target, is_new=False, sync=not is_watched)
