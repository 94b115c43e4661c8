import os
import signal
import threading

import pytest

from gpunode.gpus.health.journal import MAX_HISTORY
from gpunode.sim import faults
from gpunode.sim.machine import load_profile
from tests.support.waiting import until

HEALTHY = ("healthy", None, [])
XID_48 = ("failed", "reset", ["xid_48"])


def count(agent, index, code):
    return sum(xid["count"] for xid in agent.gpus()[index]["xids"] if xid["code"] == code)


def drain(agent):
    """Returns once both sources have delivered all that was injected so far."""
    for via, code in (("log", 14), ("nvml", 37)):
        before = count(agent, 7, code)
        faults.xid(agent.sim, 7, code, via=via)
        until(lambda: count(agent, 7, code) > before, timeout=60)


def sampled(agent, index):
    """Returns once the card has been sampled again."""
    with agent.sim.changing() as machine:
        machine.gpus[index].temperature = celsius = machine.gpus[index].temperature + 1
    until(lambda: (agent.gpus()[index]["telemetry"] or {}).get("temperature") == celsius)


@pytest.mark.parametrize("code", [13, 31, 43])
def test_a_programs_xid_is_counted_once_and_the_gpu_stays_healthy(agent, code):
    revision = agent.read("/v1/state")["revision"]
    faults.xid(agent.sim, 0, code)
    drain(agent)
    assert (count(agent, 0, code), agent.health(0)) == (1, HEALTHY)
    assert agent.read("/v1/state")["revision"] == revision


def test_the_same_xid_twice_reads_two_and_moves_last_seen(agent):
    labels = {"uuid": agent.gpus()[1]["uuid"], "code": "31"}
    seen = []
    for expected in (1, 2):
        faults.xid(agent.sim, 1, 31)
        drain(agent)
        assert agent.metric("gpunode_gpu_xid_errors_total", **labels) == [expected]
        seen += agent.metric("gpunode_gpu_xid_last_seen_timestamp_seconds", **labels)
    assert seen[1] > seen[0]


def test_unusable_lines_are_counted_and_skipped(agent):
    with agent.sim.kernel_log.open("ab") as log:
        log.write(b"4,1,1,-;NVRM: Xid (PCI:0000:18:00): 7\n")
        log.write(b"4,2,1,-;NVRM: Xid (PCI:0000:18:00): 79, \xff\xfe\n")
        log.write(b"4,3,1,-;NVRM: Xid (PCI:0000:ee:00): 79, elsewhere\n")
        log.write(b"4,4,1,-;" + b"x" * 40_000 + b"NVRM: Xid (PCI:0000:18:00): 79, late\n")
        log.write(b"4,5,1,-;evil[1]: segfault in NVRM: Xid (PCI:0000:18:00): 79, forged\n")
    drain(agent)
    for reason in ("malformed", "not_utf8", "unknown_address", "overrun"):
        assert agent.metric("gpunode_kernel_log_skipped_total", reason=reason) == [1]
    assert agent.health(0) == HEALTHY


def test_either_source_alone_fails_a_gpu_without_waiting_for_a_sample(agents):
    agent = agents.start(gpus={"interval": 600})
    for index, via in enumerate(("nvml", "log")):
        revision = agent.read("/v1/state")["revision"]
        faults.xid(agent.sim, index, 48, via=via)
        gpu = agent.read(f"/v1/state?after={revision}")["gpus"][index]
        assert (agent.health(index), gpu["free"]) == (XID_48, {"request": 0, "memory": 0})
    assert "python" not in agent.anonymous.get("/v1/gpus").content.decode()


def test_a_fatal_xid_outlives_restarts_until_a_clear_a_reset_or_a_reboot(agents):
    agent = agents.start()
    for index in range(3):
        faults.xid(agent.sim, index, 48)
    drain(agent)
    agent.restart(signal.SIGKILL)
    assert [(agent.health(index), count(agent, index, 48)) for index in range(3)] == [
        (XID_48, 1)
    ] * 3

    assert "cleared xid_48" in agent.cli("health", "clear", "--gpu", "0").stdout
    sampled(agent, 1)
    faults.reset(agent.sim, 1)
    until(lambda: agent.health(1) == HEALTHY)
    agent.restart()
    assert [agent.health(index) for index in range(3)] == [HEALTHY, HEALTHY, XID_48]

    faults.xid(agent.sim, 0, 48)
    until(lambda: agent.health(0) == XID_48)
    agent.stop()
    faults.reboot(agent.sim)
    agent.start()
    assert [agent.health(index) for index in range(3)] == [HEALTHY] * 3
    kinds = [event["kind"] for event in agent.read("/v1/health/history")["items"]]
    assert {"logged", "raised", "cleared", "reset"} <= set(kinds)
    assert "xid_48" in agent.cli("health", "history", "--gpu", "2").stdout


def test_faults_logged_while_the_agent_was_down_count_once_and_before_it_is_ready(agents):
    agent = agents.make()
    agent.sim.install(load_profile("h100x8"))
    faults.xid(agent.sim, 0, 48, count=2)
    assert (agent.start().health(0), count(agent, 0, 48)) == (XID_48, 2)
    agent.stop()
    faults.xid(agent.sim, 0, 48)
    assert count(agent.start(), 0, 48) == 3


def test_a_lost_card_stays_failed_until_it_returns_is_cleared_or_is_replaced(agents):
    agent = agents.start(gpus={"expected_count": 8})
    uuids = [gpu["uuid"] for gpu in agent.gpus()]
    for index in (1, 2):
        faults.lose(agent.sim, index)
    lost = ("failed", "reboot", ["lost", "xid_79"])
    until(lambda: agent.health(1) == agent.health(2) == lost)
    agent.restart()
    assert [gpu["uuid"] for gpu in agent.gpus()] == uuids
    assert (agent.health(1), count(agent, 1, 79), agent.health(0)) == (lost, 1, HEALTHY)
    assert agent.gpus()[1]["telemetry"] is None
    assert agent.conditions()["gpu_count"] == "expected 8 GPUs, and 6 answer"

    faults.reset(agent.sim, 1)
    until(lambda: agent.health(1) == HEALTHY)
    assert agent.admin.post(f"/v1/gpus/{uuids[2]}/clear?dry_run=true").json["forgotten"]
    assert len(agent.gpus()) == 8
    agent.admin.post(f"/v1/gpus/{uuids[2]}/clear")
    assert [gpu["uuid"] for gpu in agent.gpus()] == uuids[:2] + uuids[3:]

    faults.xid(agent.sim, 0, 48)
    until(lambda: agent.health(0) == XID_48)
    with agent.sim.changing() as machine:
        machine.gpus[0].serial = "a new card"
    until(lambda: uuids[0] not in [gpu["uuid"] for gpu in agent.gpus()])
    assert (agent.health(0), len(agent.gpus())) == (HEALTHY, 7)


def test_the_logs_other_shapes_and_overridden_classes(agents):
    agent = agents.start(health={"xids": {"13": "replace", "109": "ignore"}})
    agent.sim.log(
        "NVRM: The NVIDIA GPU 0000:18:00.0",
        "NVRM: (PCI ID: 10de:2330) installed in this system has",
        "NVRM: fallen off the bus and is not responding to commands.",
        "NVRM: Xid (PCI:0000:2a:00): 149, NETIR Nonfatal XC0 i0 Link 01 (0x0)",
        "NVRM: Xid (PCI:0000:3a:00): 149, NETIR Fatal XC0 i0 Link 01 (0x0)",
    )
    for index, code in ((3, 13), (4, 109), (5, 999)):
        faults.xid(agent.sim, index, code)
    faults.sxid(agent.sim, 12028, fatal=False)
    drain(agent)
    assert [agent.health(index) for index in range(6)] == [
        ("failed", "reboot", ["xid_79"]),
        HEALTHY,
        ("failed", "reset", ["xid_149"]),
        ("failed", "replace", ["xid_13"]),
        HEALTHY,
        ("degraded", "inspect", ["xid_999"]),
    ]
    faults.sxid(agent.sim, 23001, fatal=True)
    until(lambda: agent.health(7) == ("failed", "reboot", ["sxid_23001"]))
    assert agent.metric("gpunode_sxid_errors_total") == [1, 1]


def test_a_fifo_serves_as_the_log_across_writers(agents, tmp_path):
    simulated = agents.start()
    simulated.stop()
    os.mkfifo(fifo := tmp_path / "kmsg")
    host = simulated.sim.host
    agent = agents.start(
        None,
        host={"driver_root": host.driver_root, "proc": host.proc, "sys": host.sys, "dev": tmp_path},
    )
    for _ in range(2):
        fifo.write_text("4,0,0,-;NVRM: Xid (PCI:0000:18:00): 48, DBE\n")
    until(lambda: count(agent, 0, 48) == 2)


def test_a_storm_is_counted_exactly_and_everything_else_stays_bounded(agents):
    agent = agents.start()

    def storm():
        faults.xid(agent.sim, 0, 31, count=100_000)
        agent.sim.log(*(f"NVRM: Xid (PCI:0000:2a:00): {code}, new" for code in range(1000, 11_000)))

    (injector := threading.Thread(target=storm)).start()
    seen = set()
    until(lambda: seen.add(now := count(agent, 0, 31)) or now == 100_000, timeout=60)
    injector.join()
    drain(agent)
    assert len(seen) > 3, "the API did not answer during the storm"
    assert count(agent, 0, 31) == 100_000
    assert sum(agent.metric("gpunode_gpu_xid_errors_total")) == 110_002
    assert len(agent.metric("gpunode_gpu_xid_errors_total")) < 25
    assert len(agent.read("/v1/health/history")["items"]) < MAX_HISTORY / 10
    assert len(agent.events()) < 100
    agent.stop()
    assert agent.layout.store.stat().st_size < 200_000
