import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.agent import gpunode


def sql(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.executescript(statement)

    return damage


DAMAGE = {
    "not a database": lambda path: path.write_bytes(b"junk" * 2000),
    "missing or empty": Path.unlink,
    "has version 9": sql("PRAGMA user_version = 9; UPDATE store SET readable_from = 9"),
    "volume v is damaged": sql("UPDATE records SET body = '{' WHERE kind = 'volume'"),
}


def repair(agent, *arguments):
    return gpunode("repair", "--root", agent.root, "--config", agent.config_file, *arguments)


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_broken_store_costs_only_writes_and_repair_rebuilds_the_volumes(agents, cause):
    agent = agents.start("rtx4080")
    path = Path(agent.admin.put("/v1/volumes/v", {"size": "1G"}).json["status"]["path"])
    (path / "checkpoint").write_text("a week")
    agent.admin.put("/v1/node/cordon", {"reason": "kept"})
    agent.restart()
    agent.admin.post("/v1/volumes/v/grow", {"to": "2G"})
    agent.admin.put("/v1/volumes/v/claims/job")
    (stranger := agent.layout.default_pool / "stranger").mkdir()
    before = agent.read("/v1/state")
    agent.stop()
    DAMAGE[cause](agent.layout.store)

    assert cause in agent.start().conditions()["store_unreadable"]
    assert (agent.health(0)[0], agent.metric("gpunode_gpu_power_watts")) == ("healthy", [14])
    assert (agent.read("/v1/state")["volumes"], agent.gpus()[0]["free"]["request"]) == (None, 0)
    for method, route, body in [
        ("GET", "/v1/volumes", None),
        ("PUT", "/v1/volumes/w", {"size": 1}),
        ("DELETE", "/v1/volumes/v", None),
    ]:
        assert agent.admin.request(method, route, body).problem == (503, "unavailable")
    agent.stop()

    broken = [path.stat().st_ino for path in agent.layout.state.glob("store.db")]
    assert "stranger" in repair(agent).stdout
    assert [path.stat().st_ino for path in agent.layout.state.glob("backup/*broken*.db")] == broken

    after = agent.start().read("/v1/state")
    (old,), (new,) = before["volumes"], after["volumes"]
    assert (new["generation"], new["spec"], new["status"]["claims"]) == (2, old["spec"], ["job"])
    assert after["store_id"] not in (None, before["store_id"])
    assert after["node"]["cordon"]["reason"] == "kept"
    assert ((path / "checkpoint").read_text(), stranger.exists()) == ("a week", True)
    assert list(agent.conditions()) == ["unrecorded_data"]


def test_repair_wants_the_agent_stopped_and_leaves_a_sound_store_its_id(agents):
    agent = agents.start("none")
    agent.admin.put("/v1/volumes/v", {"size": 1})
    store_id = agent.read("/v1/state")["store_id"]
    assert "stop it first" in repair(agent).stderr
    agent.stop()
    sql("DELETE FROM records WHERE kind = 'volume'")(agent.layout.store)

    assert "Would adopt" in repair(agent, "--dry-run").stdout
    assert repair(agent).stdout.split("Adopted")[1].split()[0] == "v"
    state = agent.start().read("/v1/state")
    assert (state["store_id"], state["volumes"][0]["status"]["phase"]) == (store_id, "ready")
