"""The metrics, as Prometheus itself judges and scrapes them."""

import pytest

from gpunode.units import GIB
from tests.support.prometheus import Prometheus, promtool, scraping
from tests.support.waiting import until


@pytest.mark.parametrize("profile", ["h100x8", "a100-mig", "rtx4080", "none"])
def test_promtool_finds_nothing_to_say(agents, profile):
    node = agents.start(profile)
    assert node.admin.put("/v1/volumes/scratch", {"size": GIB}).status == 201
    until(lambda: node.metric("gpunode_volume_used_bytes"))
    text = node.anonymous.get("/metrics").content.decode()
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
