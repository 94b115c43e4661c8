import fcntl
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpunode.host.files import open_folder
from gpunode.units import GIB, MIB
from tests.support.waiting import until


@pytest.fixture
def api(agent):
    """An admin on the shared node, whose volumes are deleted afterwards."""
    yield agent.admin
    for volume in agent.read("/v1/volumes")["items"]:
        assert agent.socket.delete(f"/v1/volumes/{volume['id']}").status == 204


def free(agent):
    return agent.read("/v1/pools")["items"][0]["free"]


@contextmanager
def slow_disk(agent, volume_id):
    """Holds the volume's lock, as a tool that has not finished would."""
    with open_folder(agent.layout.default_pool / volume_id) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def test_create_grow_shrink_and_delete(agent, api):
    created = api.put("/v1/volumes/v", {"size": "1GiB"})
    assert (created.status, created.headers["ETag"]) == (201, '"1"')
    spec, status = created.json["spec"], created.json["status"]
    assert (spec["size"], spec["pool"], spec["uid"]) == (GIB, "default", os.geteuid())
    assert (status["phase"], status["size"], status["enforced"]) == ("ready", GIB, False)
    path = Path(status["path"])
    assert (list(path.iterdir()), path.stat().st_mode & 0o777) == ([], 0o700)

    grown = api.post("/v1/volumes/v/grow", {"by": "1G"}, If_Match='"1"')
    assert (grown.status, grown.json["status"]["size"], free(agent)) == (200, 2 * GIB, 8 * GIB)
    shrunk = api.post("/v1/volumes/v/shrink", {"to": GIB // 2})
    assert (shrunk.json["generation"], free(agent)) == (3, 9.5 * GIB)

    assert api.delete("/v1/volumes/v").status == 204
    assert api.delete("/v1/volumes/v", If_Match=3).status == 204
    assert (list(agent.layout.default_pool.glob("[!.]*")), free(agent)) == ([], 10 * GIB)


def test_retries_change_nothing_and_another_spec_conflicts(api):
    api.put("/v1/volumes/retried", {"size": "1G"})
    for _ in range(2):
        assert api.post("/v1/volumes/retried/grow", {"to": "2G"}).json["generation"] == 2
    for size in ("1024 MiB", 2 * GIB):
        again = api.put("/v1/volumes/retried", {"size": size, "pool": "default"})
        assert (again.status, again.json["generation"], again.json["spec"]["size"]) == (
            200,
            2,
            2 * GIB,
        )
    assert api.put("/v1/volumes/retried", {"size": "3G"}).problem == (409, "conflict")


def test_if_match_guards_changes(api):
    assert api.put("/v1/volumes/guarded", {"size": 10}, If_Match=1).problem == (
        412,
        "stale_generation",
    )
    api.put("/v1/volumes/guarded", {"size": 10})
    assert api.post("/v1/volumes/guarded/grow", {"by": 5}).problem == (400, "invalid")
    assert api.put("/v1/volumes/guarded", {"size": 20}, If_Match='"1"').json["status"]["size"] == 20
    assert api.post("/v1/volumes/guarded/grow", {"by": 5}, If_Match=1).problem == (
        412,
        "stale_generation",
    )
    assert api.delete("/v1/volumes/guarded", If_Match=1).problem == (412, "stale_generation")
    assert api.put("/v1/volumes/guarded", {"size": 20, "shared": True}, If_Match=2).status == 409

    api.delete("/v1/volumes/guarded")
    api.put("/v1/volumes/guarded", {"size": 10})
    assert api.delete("/v1/volumes/guarded", If_Match=1).problem == (412, "stale_generation")


def test_a_dry_run_checks_and_changes_nothing(agent, api):
    api.put("/v1/volumes/v", {"size": "1G"})
    before = agent.read("/v1/state")["revision"]
    assert api.put("/v1/volumes/w?dry_run=true", {"size": "1G"}).status == 201
    assert api.put("/v1/volumes/w?dry_run=true", {"size": "1T"}).problem == (409, "no_capacity")
    assert api.post("/v1/volumes/v/grow?dry_run=true", {"to": "2G"}).status == 200
    assert api.delete("/v1/volumes/v?dry_run=true").status == 204
    assert (agent.read("/v1/state")["revision"], free(agent)) == (before, 9 * GIB)


def test_refusals_carry_their_numbers(api):
    path = Path(api.put("/v1/volumes/full", {"size": "1G"}).json["status"]["path"])
    (path / "data").write_bytes(os.urandom(2 * MIB))
    full = api.post("/v1/volumes/full/grow", {"to": "11G"})
    assert (*full.problem, full.json["free"], full.json["wanted"]) == (
        409,
        "no_capacity",
        9 * GIB,
        10 * GIB,
    )
    tight = api.post("/v1/volumes/full/shrink", {"to": "1M"})
    assert (*tight.problem, tight.json["used"]) == (409, "no_capacity", 2 * MIB)
    assert api.post("/v1/volumes/full/shrink", {"by": "1G"}, If_Match=1).problem == (400, "invalid")
    assert api.post("/v1/volumes/nope/grow", {"to": 1}).problem == (404, "not_found")
    api.put("/v1/volumes/s", {"size": "1G", "shared": True})
    assert api.post("/v1/volumes/s/grow", {"to": "2G"}).problem == (409, "unsupported")


def test_racing_creates_never_overcommit(agent, api):
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda n: api.put(f"/v1/volumes/v{n}", {"size": "3G"}), range(8))
    assert sorted(answer.status for answer in answers) == [201] * 3 + [409] * 5
    assert free(agent) == GIB


def test_slow_work_answers_202_blocks_no_other_volume_and_frees_space_last(agent, api):
    api.put("/v1/volumes/v", {"size": "4G"})
    with slow_disk(agent, "v"):
        accepted = api.post("/v1/volumes/v/shrink?wait=0", {"to": "1G"})
        assert (accepted.status, accepted.json["status"]["phase"]) == (202, "shrinking")
        assert free(agent) == 6 * GIB
        assert api.post("/v1/volumes/v/grow?wait=0", {"to": "5G"}).problem == (409, "conflict")
        assert api.put("/v1/volumes/other", {"size": "1G"}).status == 201
    assert api.post("/v1/volumes/v/shrink", {"to": "1G"}).status == 200
    assert free(agent) == 8 * GIB


def test_a_shrink_that_the_disk_refuses_puts_the_old_size_back(agent, api):
    path = Path(api.put("/v1/volumes/v", {"size": "1G"}).json["status"]["path"])
    with slow_disk(agent, "v"):
        assert api.post("/v1/volumes/v/shrink?wait=0", {"to": "1M"}).status == 202
        (path / "data").write_bytes(os.urandom(2 * MIB))
    until(lambda: agent.read("/v1/volumes/v")["status"]["phase"] == "ready")
    volume = agent.read("/v1/volumes/v")
    assert (volume["spec"]["size"], volume["status"]["error"]["code"]) == (GIB, "no_capacity")
    assert api.post("/v1/volumes/v/grow", {"to": "2G"}).json["status"]["error"] is None


def test_a_folder_that_is_not_ours_is_neither_used_nor_removed(agent, api):
    (foreign := agent.layout.default_pool / "theirs").mkdir()
    (foreign / "results").touch()
    assert api.put("/v1/volumes/theirs", {"size": "1G"}).problem == (409, "conflict")
    assert api.delete("/v1/volumes/theirs").status == 204
    assert free(agent) == 10 * GIB
    (foreign / "results").unlink()
    foreign.rmdir()


def test_data_survives_a_kill_and_the_interrupted_growth_finishes(agents):
    agent = agents.start("none")
    path = Path(agent.admin.put("/v1/volumes/v", {"size": "1G"}).json["status"]["path"])
    (path / "checkpoint").write_text("week one")
    with slow_disk(agent, "v"):
        assert agent.admin.post("/v1/volumes/v/grow?wait=0", {"to": "2G"}).status == 202
        agent.stop(signal.SIGKILL)
    agent.start()
    until(lambda: agent.read("/v1/volumes/v")["status"]["size"] == 2 * GIB)
    assert (path / "checkpoint").read_text() == "week one"


def test_growth_draws_on_the_volumes_own_pool(agents, tmp_path):
    pools = {
        name: {"kind": "directory", "path": tmp_path / name, "capacity": capacity}
        for name, capacity in (("small", "1G"), ("large", "9G"))
    }
    api = agents.start("none", pools=pools).admin
    assert "choose from small, large" in api.put("/v1/volumes/v", {"size": 1}).json["detail"]
    assert (
        "did you mean 'small'"
        in api.put("/v1/volumes/v", {"size": 1, "pool": "smal"}).json["detail"]
    )
    assert api.put("/v1/volumes/v", {"size": "1G", "pool": "small"}).status == 201
    assert api.post("/v1/volumes/v/grow", {"to": "2G"}).problem == (409, "no_capacity")


def test_resizing_is_advertised_only_while_a_pool_can(agents, tmp_path):
    (blocked := tmp_path / "pool").touch()
    agent = agents.start("none", pools={"p": {"kind": "directory", "path": blocked}})
    assert agent.read("/v1/node")["capabilities"] == []
    assert str(blocked) in agent.conditions()["pool_unusable"]
    assert agent.admin.put("/v1/volumes/v", {"size": 1}).problem == (409, "unsupported")
    blocked.unlink()
    until(lambda: "RESIZE_VOLUME" in agent.read("/v1/node")["capabilities"])
