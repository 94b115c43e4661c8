"""Threads that work through tasks, with a bound on how many may wait."""

import queue
import threading
from collections.abc import Callable

from gpunode.buffers.transfer.tally import Tally


class Crew:
    def __init__(self, size: int, tally: Tally) -> None:
        self._size, self._tally = size, tally
        self._tasks: queue.Queue[tuple[Callable[[], None], str | None]] = queue.Queue(2 * size)
        self._started = 0

    def submit(self, task: Callable[[], None], source: str | None = None) -> None:
        """Blocks while the crew is behind. `source` is what to report if it is missing."""
        if self._started < self._size:
            threading.Thread(target=self._work, daemon=True).start()
            self._started += 1
        self._tasks.put((task, source))

    def wait(self) -> None:
        self._tasks.join()

    def _work(self) -> None:
        while True:
            task, source = self._tasks.get()
            with self._tally.recording(source):
                task()
            self._tasks.task_done()
