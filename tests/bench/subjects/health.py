"""How soon a waiting client hears of a fault, and what a hung driver costs a scraper."""

import json
import time
from contextlib import closing
from statistics import median, quantiles

from gpunode.sim import faults
from tests.bench.figure import Figure
from tests.support.waiting import until

FAULTS = 400
SCRAPES = 2000


def figures(agents):
    yield from fault_to_watcher(agents.start(base={}))
    yield from hung_beside_well(agents.start(base={}), agents.start(base={}))


def fault_to_watcher(agent):
    """Each fault follows the last one's clear at once, so it meets an agent that is still busy."""
    delays = [milliseconds_to_hear(agent, number % 8) for number in range(FAULTS)]
    agent.stop()
    name = f"Xid 79 to a waiting `/v1/state` client, {FAULTS} faults"
    yield Figure(f"{name}, p50", median(delays), "ms")
    yield Figure(f"{name}, p99", quantiles(delays, n=100)[98], "ms", at_most=100)


def milliseconds_to_hear(agent, index):
    reader = agent.reader
    state = reader.get("/v1/state").json
    assert state["gpus"][index]["health"]["state"] == "healthy", "the last clear did not hold"
    with closing(reader.connect()) as watcher:
        headers = {"Authorization": f"Bearer {reader.token}"}
        watcher.request("GET", f"/v1/state?after={state['revision']}", headers=headers)
        reader.get("/healthz")  # once a later request is answered, the watcher's is waiting
        began = time.perf_counter()
        faults.xid(agent.sim, index, 79)
        gpu = json.load(watcher.getresponse())["gpus"][index]
        seconds = time.perf_counter() - began
    assert gpu["health"]["state"] == "failed", "something else woke the watcher"
    assert agent.admin.post(f"/v1/gpus/{gpu['uuid']}/clear").status == 200
    return seconds * 1000


def hung_beside_well(hung, well):
    """Past the deadline the readings are withdrawn, so only the first pair serve the same text."""
    faults.break_driver(hung.sim, "hang")
    until(lambda: hung.metric("gpunode_sample_age_seconds")[0] > 6)  # a sample is overdue
    yield from compare_scrapes(hung, well, "before the deadline")
    assert hung.health(0)[0] == "healthy", "the deadline passed during the measurement"
    until(lambda: hung.health(0)[0] == "unknown", timeout=60)
    yield from compare_scrapes(hung, well, "past the deadline")


def compare_scrapes(hung, well, when):
    with closing(hung.anonymous.connect()) as first, closing(well.anonymous.connect()) as second:
        # In turns, so that a busy spell on the machine slows both.
        rounds = [(scrape_milliseconds(first), scrape_milliseconds(second)) for _ in range(SCRAPES)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    name = f"Scrape with the driver hung, {when}"
    yield Figure(f"{name} (median of {SCRAPES})", ours, "ms", peer=("driver well", theirs))
    yield Figure(f"{name}, against the driver well", ours / theirs, "times", at_most=1.2)


def scrape_milliseconds(connection):
    began = time.perf_counter()
    connection.request("GET", "/metrics")
    response = connection.getresponse()
    response.read()
    assert response.status == 200, response.status
    return (time.perf_counter() - began) * 1000
