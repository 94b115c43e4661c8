"""The time from exec to the first 200 from /readyz, with the page cache warm."""

import time
from statistics import median

from tests.bench.figure import Figure
from tests.support.waiting import until

RUNS = 5


def figures(agents):
    nodes = [agents.make(base={}) for _ in range(RUNS)]
    for start in ("first start on a new root", "restart"):
        seconds = median(seconds_to_ready(agent) for agent in nodes)
        yield Figure(f"Time to ready, {start} (median of {RUNS})", seconds, "s", at_most=1.5)


def seconds_to_ready(agent):
    began = time.perf_counter()
    http = agent.launch().anonymous
    until(lambda: http.get("/readyz").status == 200)
    seconds = time.perf_counter() - began
    assert len(agent.gpus()) == 8, "the agent was ready without its GPUs"
    agent.stop()
    return seconds
