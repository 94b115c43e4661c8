from gpunode.units import GIB, MIB
from tests.support.waiting import until


def test_gpus_are_measured_in_base_units_and_the_unsupported_is_absent(agent):
    uuid = agent.gpus()[6]["uuid"]
    assert agent.metric("gpunode_gpu_info", uuid=uuid, index="6", minor="0") == [1]
    assert agent.metric("gpunode_gpu_memory_total_bytes", uuid=uuid) == [81559 * MIB]
    assert agent.metric("gpunode_gpu_power_watts", uuid=uuid) == [71]
    assert agent.metric("gpunode_gpu_temperature_celsius") == [33] * 8
    assert agent.metric("gpunode_gpu_fan_speed_ratio") == []
    assert agent.metric("gpunode_node_info", simulated="true", driver_version="570.86.15") == [1]


def test_pools_volumes_and_requests_are_measured(agent):
    agent.admin.put("/v1/volumes/v", {"size": "1G"})
    assert agent.metric("gpunode_pool_free_bytes", pool="default") == [9 * GIB]
    assert agent.metric("gpunode_volume_size_bytes", volume="v") == [GIB]
    put = {"route": "PUT /v1/volumes/{id}", "status": "201"}
    until(lambda: agent.metric("gpunode_http_requests_total", **put) == [1])


def test_between_samples_only_the_age_changes(agents):
    agent = agents.start(gpus={"interval": 600}, volumes={"interval": 600})
    first = agent.socket.get("/metrics").content.splitlines()
    (age,) = agent.metric("gpunode_sample_age_seconds")
    until(lambda: agent.metric("gpunode_sample_age_seconds")[0] > age)
    assert agent.socket.get("/metrics").content.splitlines()[:-1] == first[:-1]
