"""Keeps one probe process, and never waits on it past the deadline."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpunode.config import HostConfig
from gpunode.errors import explain
from gpunode.gpus.sample import Refusal, Sample
from gpunode.host.driver_root import DriverRoot, loaded_module_version
from gpunode.host.tasks import in_thread

_MAX_MESSAGE = 16 * 2**20
_GRACE_SECONDS = 2.0

_decode = msgspec.json.Decoder(Sample | Refusal).decode


@dataclass(frozen=True)
class NoLibrary:
    detail: str


@dataclass(frozen=True)
class Silence:
    """The probe hung or died."""

    detail: str


Outcome = Sample | Refusal | NoLibrary | Silence


class Probe:
    def __init__(self, host: HostConfig) -> None:
        self._host = host
        self._process: asyncio.subprocess.Process | None = None
        self._library: Path | None = None
        self._is_working = False

    async def sample(self, deadline: float) -> Outcome:
        try:
            async with asyncio.timeout(deadline):
                outcome = await self._ask()
        except TimeoutError:
            outcome = Silence(f"NVML has not answered for {deadline:g} s")
        except (OSError, ValueError) as error:
            outcome = Silence(f"the NVML probe failed: {explain(error)}")
        if isinstance(outcome, Silence):
            await self.stop(grace=0)
        self._is_working = isinstance(outcome, Sample)
        return outcome

    async def stop(self, grace: float = _GRACE_SECONDS) -> None:
        """Asks first: killing a client in the middle of a call has frozen some drivers."""
        if self._process is None:
            return
        assert self._process.stdin
        self._process.stdin.close()
        if not await self._exits_within(grace):
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._exits_within(_GRACE_SECONDS)

    async def _ask(self) -> Outcome:
        if not self._is_working:
            # Only a new process can load another library, and only a failing one needs to.
            library = await in_thread(self._find_library)
            if library != self._library:
                await self.stop()
                self._library = library
        if self._library is None:
            return NoLibrary(f"there is no libnvidia-ml.so.1 under {self._host.driver_root}")
        if self._process is None or self._process.returncode is not None:
            self._process = await _spawn(self._library)
        assert self._process.stdin
        assert self._process.stdout
        if self._process.stdin.is_closing():
            # Another probe would only join it in the kernel, and they would pile up.
            return Silence(f"the last probe (pid {self._process.pid}) is stuck in the driver")
        self._process.stdin.write(b"\n")
        if line := await self._process.stdout.readline():
            outcome: Sample | Refusal = _decode(line)
            return outcome
        return Silence(f"the NVML probe ended with status {await self._process.wait()}")

    def _find_library(self) -> Path | None:
        """Prefers the loaded module's version: with two installed, the link goes to the higher."""
        module = loaded_module_version(self._host.proc)
        exact = [f"libnvidia-ml.so.{module}"] if module else []
        return DriverRoot(self._host.driver_root).find_library(*exact, "libnvidia-ml.so.1")

    async def _exits_within(self, seconds: float) -> bool:
        assert self._process
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds)
        return self._process.returncode is not None


async def _spawn(library: Path) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        # -P keeps the working folder, which may be anyone's, out of root's import path.
        *(sys.executable, "-P", "-W", "ignore", "-m", "gpunode.gpus.probe_main", library),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=_MAX_MESSAGE,
        start_new_session=True,  # a terminal's Ctrl-C is for the agent, which then stops the probe
    )
