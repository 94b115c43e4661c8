from contextlib import closing

import pytest

from gpunode.config import Config
from gpunode.layout import Layout
from gpunode.node.repair import repair
from gpunode.store.database import Database

RESOURCES = ("volume", "share", "buffer")
KINDS = ("epoch", "cordon", "pool", "health", *RESOURCES, *(f"deleted-{k}" for k in RESOURCES))


@pytest.mark.parametrize("kind", KINDS)
async def test_repair_drops_a_damaged_record_of_any_kind(tmp_path, kind):
    layout = Layout(tmp_path)
    for folder in (layout.state, layout.run):
        folder.mkdir(parents=True)
    with closing(Database(layout.store)) as database:
        database.write({(kind, "a"): "{", ("epoch", "admin"): "7"})

    result = await repair(layout, Config(), dry_run=False)

    assert f"{kind} a is damaged" in (result.fault or "")
    with closing(Database(layout.store)) as database:
        assert database.read().rows == {("epoch", "admin"): "7"}
