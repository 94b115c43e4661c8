"""The agent's CPU time for one change, with forty watchers beside one, on a node that is in use."""

import asyncio

import aiohttp

from tests.bench.figure import compare
from tests.bench.subjects.idle import own_seconds

VOLUMES, SHARES, CHANGES, ROUNDS = 500, 100, 20, 5


def figures(agents):
    pools = {"default": {"kind": "directory", "capacity": "10GiB"}}
    quiet = {"interval": 600}
    agent = agents.start(base={}, pools=pools, volumes=quiet, gpus=quiet)
    api = agent.socket
    for number in range(VOLUMES):
        assert api.put(f"/v1/volumes/v{number}", {"size": 1}).status == 201
    for number in range(SHARES):
        assert api.put(f"/v1/shares/s{number}", {"request": 0.01}).status == 201
    rounds = [[asyncio.run(cost(agent, count)) for count in (40, 1)] for _ in range(ROUNDS)]
    name = f"CPU for a change, with 40 watchers of {VOLUMES} volumes and {SHARES} shares"
    yield from compare(name, rounds, "ms", "with one watcher")


async def cost(agent, count):
    headers = {"Authorization": f"Bearer {agent.token('admin')}"}
    async with aiohttp.ClientSession(agent.url, headers=headers) as http:

        async def watch(after):
            async with http.get("/v1/state", params={"after": after}) as response:
                return await response.read()

        revision, before = agent.read("/v1/state")["revision"], own_seconds(agent.process.pid)
        for change in range(CHANGES):
            watchers = asyncio.gather(*(watch(revision + change) for _ in range(count)))
            reason = f"change {revision + change}"
            async with http.put("/v1/node/cordon", json={"reason": reason}):
                assert all(reason.encode() in state for state in await watchers)
        return 1000 * (own_seconds(agent.process.pid) - before) / CHANGES
