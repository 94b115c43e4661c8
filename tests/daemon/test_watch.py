"""`gpunode status --watch` on a pseudo-terminal."""

import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

from gpunode.sim import faults
from tests.support.agent import GPUNODE
from tests.support.waiting import until


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.written = b""

    def screen(self):
        """The last whole frame, without its colours."""
        with suppress(BlockingIOError):
            while True:
                self.written += os.read(self._descriptor, 1 << 16)
        frame = [b"", *self.written.split(b"\x1b[H")][-2].decode()
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", frame)

    def wait_for(self, words):
        return until(lambda: words in (screen := self.screen()) and screen, 60)


@contextmanager
def watching(agent, columns, lines):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    size = {"COLUMNS": str(columns), "LINES": str(lines)}
    env = {"GPUNODE_ROOT": str(agent.root), "TERM": "xterm", "LANG": "C.UTF-8"} | size
    command = [GPUNODE, "status", "--watch"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        terminal = Terminal(ours)
        try:
            yield terminal
            process.send_signal(signal.SIGINT)
            until(lambda: terminal.screen() and process.poll() is not None)
            assert process.returncode == 130
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_it_shows_faults_and_records_and_says_when_it_is_stale(agents):
    agent = agents.start()
    agent.socket.put("/v1/shares/train", {"request": 0.3})
    agent.socket.put("/v1/volumes/scratch", {"size": "1GiB"})
    with watching(agent, 120, 40) as terminal:
        screen = terminal.wait_for("live")
        assert screen.count("healthy") == 8
        assert all(word in screen for word in ("SIMULATED", "train", "30% to 100%", "scratch"))

        faults.xid(agent.sim, 3, 79)
        assert re.search(r"GPU 3 +xid_79 +reboot", terminal.wait_for("xid_79"))
        agent.socket.put("/v1/node/cordon", {"reason": "[red]fans[/red]"})
        terminal.wait_for("[red]fans[/red]")

        agent.stop()
        terminal.wait_for("STALE")
        agent.start()
        terminal.wait_for("live")


def test_many_volumes_push_nothing_off_a_small_screen(agents):
    agent = agents.start()
    for number in range(30):
        agent.socket.put(f"/v1/volumes/v{number}", {"size": "1MiB"})
    with watching(agent, 80, 24) as terminal:
        screen = terminal.wait_for("of 30 rows")
    assert "directory" in screen  # the pools come last
    assert len(screen.splitlines()) <= 24


def test_a_failed_gpu_is_explained_on_a_small_screen_full_of_mig_devices(agents):
    agent = agents.start()
    for index in range(7):
        faults.partition(agent.sim, index, ["1g.10gb"] * 7)
    faults.xid(agent.sim, 7, 79)
    agent.socket.put("/v1/node/cordon", {"reason": "fans"})
    until(lambda: agent.health(7)[0] == "failed" and len(agent.gpus()[6]["mig_devices"]) == 7)
    with watching(agent, 80, 16) as terminal:
        screen = terminal.wait_for("of 49 rows")
    assert re.search(r"GPU 7 +xid_79 +reboot", screen)
    assert "directory" in screen


def test_a_pipe_is_refused(agent):
    refused = agent.cli("status", "--watch")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "--json" in refused.stderr
