"""The metrics, as Prometheus itself judges and scrapes them."""

import json
import re
from urllib.parse import urlsplit

import pytest

from gpunode.sim import faults
from gpunode.units import GIB
from tests.support.agent import REPOSITORY
from tests.support.prometheus import Prometheus, promtool, scraping
from tests.support.waiting import until

DASHBOARD = REPOSITORY / "config/grafana/gpunode.json"


def make_eventful(node):
    """Brings out the series that a quiet node lacks."""
    assert node.admin.put("/v1/volumes/scratch", {"size": GIB}).status == 201
    assert node.admin.put("/v1/node/cordon", {"reason": "rehearsal"}).status in (200, 201)
    faults.load(node.sim, 0, 80, 10 * GIB)
    faults.xid(node.sim, 0, 13)
    faults.heat(node.sim, 1, 95)
    faults.ecc(node.sim, 2, 1, corrected=False)
    faults.partition(node.sim, 3, ["3g.40gb", "1g.10gb"])
    faults.sxid(node.sim, 12028, fatal=False)
    faults.lose(node.sim, 7)
    until(lambda: node.metric("gpunode_gpu_health_reason", code="lost"))
    for name in ("gpu_throttled", "mig_info", "sxid_errors_total", "volume_used_bytes"):
        until(lambda: node.metric(f"gpunode_{name}"))
    return node


@pytest.mark.parametrize("profile", ["h100x8", "a100-mig", "rtx4080", "none"])
def test_promtool_finds_nothing_to_say(agents, profile):
    node = agents.start(profile)
    assert node.admin.put("/v1/volumes/scratch", {"size": GIB}).status == 201
    until(lambda: node.metric("gpunode_volume_used_bytes"))
    text = node.anonymous.get("/metrics").content.decode()
    assert promtool("check", "metrics", text=text) == (0, "")


def test_nor_does_it_with_faults_mig_and_volumes(agents):
    text = make_eventful(agents.start()).anonymous.get("/metrics").content.decode()
    assert promtool("check", "metrics", text=text) == (0, "")


def test_prometheus_scrapes_gpus_and_follows_a_volume(agents, tmp_path):
    node = agents.start()
    assert node.admin.put("/v1/volumes/scratch", {"size": GIB}).status == 201
    with Prometheus(tmp_path / "prometheus", scraping(node)) as prometheus:
        assert until(lambda: prometheus.values("up")) == [1]
        memory = prometheus.query("gpunode_gpu_memory_total_bytes")
        assert len(memory) == 8
        assert {labels["uuid"]: value for labels, value in memory} == {
            gpu["uuid"]: gpu["memory"] for gpu in node.gpus()
        }

        size = 'gpunode_volume_size_bytes{volume="scratch"}'
        assert prometheus.values(size) == [GIB]
        assert node.admin.post("/v1/volumes/scratch/grow", {"to": 2 * GIB}).status == 200
        until(lambda: prometheus.values(size) == [2 * GIB])


def test_prometheus_keeps_every_sample_under_dcgm_names(agents, tmp_path):
    node = make_eventful(agents.start(metrics={"dcgm_names": True}))
    text = node.anonymous.get("/metrics").content.decode()
    served = len(re.findall("^DCGM_", text, re.MULTILINE))
    with Prometheus(tmp_path / "prometheus", scraping(node)) as prometheus:
        assert until(lambda: prometheus.values("up")) == [1]
        # Of two samples with the same labels, Prometheus would drop one without a word.
        assert len(prometheus.query('{__name__=~"DCGM_.+"}')) == served
        assert prometheus.values('DCGM_FI_DEV_GPU_UTIL{gpu="0"}') == [80]
        assert prometheus.values('DCGM_FI_DEV_XID_ERRORS{gpu="2"}') == [48]
        assert len(prometheus.values('DCGM_FI_DEV_FB_FREE{gpu="3", GPU_I_ID!=""}')) == 2


def test_each_dashboard_query_gives_data_with_the_labels_that_it_shows(agents, tmp_path):
    node = make_eventful(agents.start())
    instance = urlsplit(node.url).netloc
    dashboard = json.loads(DASHBOARD.read_text())
    with Prometheus(tmp_path / "prometheus", scraping(node)) as prometheus:
        until(lambda: prometheus.values("count_over_time(up[1m]) >= 2"))  # for the rates

        _, chooser = dashboard["templating"]["list"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", chooser["query"]).groups()
        assert prometheus.api(f"label/{label}/values", **{"match[]": metric}) == [instance]

        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$instance", instance)
                series = prometheus.query(query.replace("$__rate_interval", "1m"))
                assert series, query
                labels = {name for labels, _ in series for name in labels}
                assert labels_shown(panel, target) <= labels, query


def labels_shown(panel, target):
    if panel["type"] == "table":
        return set(panel["transformations"][0]["options"]["include"]["names"])
    return set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
