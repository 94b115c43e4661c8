"""Finds out whether an agent runs, and takes its word on what it watches."""

import asyncio
import itertools
import os
from contextlib import suppress
from pathlib import Path

from gpunode.client import Client, ClientError
from gpunode.doctor import findings
from gpunode.doctor.findings import Finding, not_checked, ok, problem
from gpunode.doctor.patient import Patient
from gpunode.host.files import read_attribute, read_number
from gpunode.layout import Layout
from gpunode.node.models import Node

_POLL_SECONDS = 0.1


def lock_holder(layout: Layout) -> int | None:
    """Blocks. Trying the lock itself would turn away an agent that starts at that moment."""
    with suppress(OSError):
        pid, inode = read_number(layout.pid_file), layout.state.stat().st_ino
        for line in (read_attribute(Path("/proc/locks")) or "").splitlines():
            _, kind, _, _, holder, file, *_ = line.split()
            if (kind, holder) == ("FLOCK", str(pid)) and file.endswith(f":{inode}"):
                return pid
    return None


def config_file_of(pid: int) -> Path | None:
    """Blocks. The `--config` with which that agent was started.

    A PermissionError passes, so that a file that we cannot find is not taken for no file.
    """
    with suppress(FileNotFoundError, ProcessLookupError):
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        for word, following in itertools.pairwise(words):
            flag, _, value = word.partition("=")
            if flag == "--config":
                path = Path(value or following)
                return path if path.is_absolute() else Path(f"/proc/{pid}/cwd").readlink() / path
    return None


async def ask(patient: Patient, pid: int | None) -> list[Finding]:
    """Waits for an agent that is starting. Sets `patient.node` if one answers."""
    silence = f"it has not answered for {patient.deadline:g} s"
    async with Client(patient.layout.socket, retries=0, timeout=2 * patient.deadline) as client:
        with suppress(TimeoutError):
            async with asyncio.timeout(patient.deadline):
                while True:
                    try:
                        patient.node = await client.node()
                        if patient.node.ready:
                            return await _take_its_word(patient, patient.node, client)
                    except ClientError as error:
                        if pid is None:
                            return [problem("agent_down", f"it is not running: {error}")]
                        silence = str(error)
                    await asyncio.sleep(_POLL_SECONDS)
    if patient.node and not patient.node.ready:
        return [problem("starting", f"it is still starting after {patient.deadline:g} s")]
    patient.node = None
    return [problem("agent_silent", f"an agent runs (pid {pid or 'unknown'}), but {silence}")]


async def _take_its_word(patient: Patient, node: Node, client: Client) -> list[Finding]:
    patient.gpus, driver = await client.gpus(), await client.driver()
    found = [
        ok("agent", f"version {node.version} is ready at {node.url}"),
        *(ok(check, "the agent reports nothing amiss") for check in ("pools", "store", "work")),
        *findings.of_conditions(node.conditions),
        *findings.of_gpus(patient.gpus, driver.version),
    ]
    if any(gpu.telemetry for gpu in patient.gpus):
        found.append(ok("devices", "the agent reports nothing amiss"))
    elif patient.gpus:
        found.append(not_checked("devices", "no GPU answers", "see the driver's finding"))
    return found
