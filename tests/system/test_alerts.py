"""The shipped scrape config and alert rules."""

from pathlib import Path

import pytest
import yaml

from gpunode.sim import faults
from tests.support.agent import REPOSITORY
from tests.support.prometheus import QUICK, Prometheus, promtool
from tests.support.waiting import until

CONFIG = REPOSITORY / "config/prometheus/prometheus.yml"
RULES = CONFIG.with_name("alerts.yml")
CASES = Path(__file__).with_name("alert_cases.yml")


def load(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture
def node(agents):
    """Where the shipped config looks for it."""
    node = agents.make(gpus={"expected_count": 8, "deadline": 2})
    node.listen = "127.0.0.1:9477"
    return node.start()


@pytest.fixture
def prometheus(node, tmp_path):
    """On the shipped config, only quicker."""
    config = load(CONFIG) | {"global": QUICK}
    config["rule_files"] = [CONFIG.parent / name for name in config["rule_files"]]
    with Prometheus(tmp_path / "prometheus", config) as prometheus:
        until(lambda: prometheus.values("gpunode_ready") == [1])
        yield prometheus


def test_promtool_accepts_the_config_and_its_rules():
    status, said = promtool("check", "config", "--lint-fatal", CONFIG)
    assert status == 0, said


def test_the_cases_pass():
    status, said = promtool("test", "rules", CASES)
    assert status == 0, said


def test_every_alert_has_a_case_in_which_it_fires():
    rules = [rule for group in load(RULES)["groups"] for rule in group["rules"]]
    checks = [check for case in load(CASES)["tests"] for check in case.get("alert_rule_test", [])]
    fired = {check["alertname"] for check in checks if check["exp_alerts"]}
    assert fired == {rule["alert"] for rule in rules if "alert" in rule}


def test_xid_79_pages_once_even_when_the_card_then_vanishes(node, prometheus):
    assert prometheus.alerts() == []

    faults.xid(node.sim, 3, 79)
    until(lambda: prometheus.values("gpunode_gpu_xid_errors_total"))
    (alert,) = prometheus.alerts()
    expected = {"alertname": "GpuFailed", "severity": "critical", "uuid": node.gpus()[3]["uuid"]}
    assert expected.items() <= alert["labels"].items()
    assert alert["state"] == "firing"
    assert alert["annotations"]["summary"] == (
        "GPU 3 on 127.0.0.1:9477 has failed: xid_79 (advice: reboot)."
    )

    faults.lose(node.sim, 3)
    until(lambda: prometheus.values('gpunode_conditions{code="gpu_count"}'))
    (later,) = prometheus.alerts()
    assert (later["labels"], later["activeAt"]) == (alert["labels"], alert["activeAt"])
    assert "lost (advice: reboot)" in later["annotations"]["summary"]


def test_a_released_driver_raises_no_alert_and_a_hung_one_raises_one(node, prometheus):
    assert node.admin.put("/v1/driver/release", {"seconds": 600}).status == 200
    until(lambda: prometheus.values('gpunode_conditions{code="driver_released"}'))
    assert prometheus.alerts() == []

    faults.break_driver(node.sim, "hang")
    assert node.admin.delete("/v1/driver/release").status == 204
    until(lambda: prometheus.values('gpunode_conditions{code="driver_unresponsive"}'))
    (alert,) = prometheus.alerts()
    assert alert["labels"]["alertname"] == "GpusUnknown"
    assert "8 GPUs get no work: driver_unresponsive" in alert["annotations"]["summary"]
