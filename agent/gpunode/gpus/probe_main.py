"""The probe process: `python -m gpunode.gpus.probe_main LIBRARY`.

Each line on its input asks for a sample, and each line of its output is a JSON message.
"""

import ctypes
import os
import signal
import sys
import time

import msgspec
import pynvml

from gpunode.gpus import nvml
from gpunode.gpus.sample import Refusal, Sample

_PR_SET_PDEATHSIG = 1
_REOPEN_SECONDS = 60


class Session:
    """NVML lists the cards when it starts, so it is started again to find one that came back."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._opened_at: float | None = None

    def sample(self) -> Sample | Refusal:
        try:
            opened_at = self._open()
            sample = nvml.read_sample()
        except (pynvml.NVMLError, OSError, UnicodeDecodeError) as error:
            self.close()
            return Refusal(getattr(error, "value", None), str(error))
        is_old = time.monotonic() - opened_at > _REOPEN_SECONDS
        if not sample.cards or (sample.unreadable and is_old):
            self.close()
        return sample

    def close(self) -> None:
        if self._opened_at is not None:
            self._opened_at = None
            nvml.ask(pynvml.nvmlShutdown)

    def _open(self) -> float:
        if self._opened_at is None:
            # pynvml loads NVML by name only. The loader gives it this file, which bears that name.
            ctypes.CDLL(self._library)
            pynvml.nvmlInit()
            self._opened_at = time.monotonic()
        return self._opened_at


def main() -> None:
    # A probe that hangs in the driver never sees its input close, yet must end with the agent.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Whatever the driver's libraries print must not land among the messages.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    session = Session(sys.argv[1])
    for _request in sys.stdin.buffer:
        output.write(msgspec.json.encode(session.sample()) + b"\n")
        output.flush()
    session.close()


if __name__ == "__main__":
    main()
