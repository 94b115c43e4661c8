"""Turns between real processes. The exact splits are for `make bench` to measure."""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from gpunode.layout import socket_address
from gpunode.units import MIB
from tests.support.waiting import until

# It launches for ever. To each line it answers with its GPU time and the clock, in seconds.
BUSY = """
import ctypes, sys, threading, time
cuda, pointer, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
cuda.simBusyNanoseconds.restype = ctypes.c_uint64

def launch():
    cuda.cuCtxSetCurrent(context)
    while cuda.cuLaunchKernel(kernel, 1000, 1, 1, 1, 1, 1, 0, None, None, None) == 0:
        pass

context = ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
cuda.cuCtxSetCurrent(context)
assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(64 << 20)) == 0
cuda.cuModuleLoadData(ctypes.byref(pointer), b"any")
cuda.cuModuleGetFunction(ctypes.byref(kernel), pointer, b"any")
threading.Thread(target=launch, daemon=True).start()
for _ in sys.stdin:
    print(cuda.simBusyNanoseconds() / 1e9, time.monotonic(), flush=True)
"""


class Job:
    def __init__(self, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen([sys.executable, "-c", BUSY], env=os.environ | env, **pipes)

    def reading(self):
        self.process.stdin.write(b"\n")
        return [float(word) for word in self.process.stdout.readline().split()]

    def fraction_while_using(self, gpu_seconds):
        used, started = self.reading()
        until(lambda: self.reading()[0] >= used + gpu_seconds)
        now_used, now = self.reading()
        return (now_used - used) / (now - started)


@pytest.fixture
def node(agents):
    return agents.start("rtx4080")


@pytest.fixture
def start(node):
    with ExitStack() as stack:

        def start_in_new_share(name, **spec):
            job = Job(node.admin.put(f"/v1/shares/{name}", spec).json["status"]["env"])
            stack.enter_context(job.process)
            stack.callback(job.process.kill)
            job.fraction_while_using(0.02)
            return job

        yield start_in_new_share


def usage(node, name):
    return node.read(f"/v1/shares/{name}")["status"]["usage"]


def test_the_larger_request_gets_more_and_usage_shows_it(node, start):
    small, large = start("small", request=0.2), start("large", request=0.8)
    before = small.reading()[0]
    large.fraction_while_using(0.8)
    assert 0 < small.reading()[0] - before < 0.6
    shown = usage(node, "small")
    assert (shown["processes"], shown["memory"]) == (1, 64 * MIB)
    assert min(shown["gpu_seconds"], shown["throttled_seconds"]) > 0

    lower = node.admin.put("/v1/shares/small", {"request": 0.2, "memory": "32M"}, If_Match=1)
    assert (*lower.problem, lower.json["used"]) == (409, "no_capacity", 64 * MIB)
    assert node.admin.delete("/v1/shares/small").problem == (409, "in_use")
    assert node.admin.delete("/v1/shares/small?force=true").status == 204
    large.process.kill()
    until(lambda: node.admin.delete("/v1/shares/large").status == 204)


def test_a_lowered_limit_holds_with_the_agent_stopped_or_dead_and_the_job_rejoins(node, start):
    job = start("a", request=0.1)
    assert node.cli("share", "change", "a", "--limit", "0.2").returncode == 0
    for how in (signal.SIGSTOP, signal.SIGKILL):
        node.process.send_signal(how)
        assert job.fraction_while_using(0.2) < 0.4

    node.restart(signal.SIGKILL)
    with Client(node, "a") as rival:
        until(lambda: rival.ask() == "contended")  # only a job that has rejoined can contend


def test_a_raised_limit_shortens_the_wait_that_the_old_one_had_imposed(node, start):
    spec = {"request": 0.001, "memory": "1G"}
    job = start("a", **spec)
    assert node.admin.put("/v1/shares/a", spec | {"limit": 0.001}, If_Match=1).status == 200
    with (node.layout.shares / "a/state/ledger").open("r+b") as ledger:
        ledger.seek(32)
        ledger.write(struct.pack("=q", time.monotonic_ns() + 100 * 10**9))  # after 0.1 s of work
    assert node.admin.put("/v1/shares/a", spec | {"limit": 0.9}, If_Match=2).status == 200
    job.fraction_while_using(0.05)


class Client(socket.socket):
    """Speaks for a share on the agent's socket for turns."""

    def __init__(self, node, share):
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with socket_address(node.layout.turns / "socket") as address:
            self.connect(address)
        self.send((node.layout.shares / share / "state/limits").read_bytes()[88:120])
        self.settimeout(20)

    def say(self, word, card=0, nanoseconds=0):
        self.send(struct.pack("=IIq", word, card, nanoseconds))

    def ask(self):
        self.say(4)  # done, and wants again
        return {5: "present", 6: "grant", 7: "contended"}[self.recv(16)[0]]


def test_stopped_silent_and_garbling_clients_stall_nobody_and_crash_nothing(node, start):
    honest, stopped = start("honest", request=0.3), start("stopped", request=0.3)
    stopped.process.send_signal(signal.SIGSTOP)
    honest.fraction_while_using(0.2)

    with Client(node, "stopped") as silent:
        silent.say(1)
        honest.fraction_while_using(0.2)
    for nonsense in (b"x", struct.pack("=IIq", 1, 99, 0), struct.pack("=IIq", 3, 0, -(2**63))):
        with Client(node, "stopped") as garbling:
            garbling.send(nonsense)
    ledger = node.layout.shares / "stopped/state/ledger"
    for content in (b"\xff" * ledger.stat().st_size, b"\xff" * 200, b""):
        ledger.write_bytes(content)
        assert (
            node.socket.get("/v1/shares/stopped").status
            == node.socket.get("/metrics").status
            == 200
        )
    honest.fraction_while_using(0.1)
