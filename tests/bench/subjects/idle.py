"""The CPU time of all the agent's processes while nobody calls it."""

import ctypes
import os
import time
from pathlib import Path

from tests.bench.figure import Figure
from tests.bench.subjects.memory import family
from tests.support.waiting import until

SECONDS = 30


def figures(agents):
    agent = agents.start(base={})
    # Profiling takes two samples, so by then the work of starting is over.
    until(lambda: agent.gpus()[7]["telemetry"]["profiling"])
    began, before = time.monotonic(), cpu_seconds(agent)
    time.sleep(SECONDS)
    share = (cpu_seconds(agent) - before) / (time.monotonic() - began)
    assert agent.metric("gpunode_sample_age_seconds")[0] < 6, "the agent had stopped sampling"
    name = f"Idle CPU of all processes, 8 GPUs, over {SECONDS} s"
    yield Figure(name, share * 100, "% of a core", at_most=0.5)


def cpu_seconds(agent):
    return sum(own_seconds(pid) + reaped_seconds(pid) for pid in family(agent.process.pid))


def own_seconds(pid):
    """The process's CPU clock counts nanoseconds, and threads that have ended too."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def reaped_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
