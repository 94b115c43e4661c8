"""Scrapes a second, beside node_exporter serving the same samples from a text file.

node_exporter parses its file on every request, and the agent renders once for each sample: this
compares what a scraper sees, not equal work.
"""

import re
import subprocess
from contextlib import contextmanager
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from tests.bench.figure import Figure
from tests.support.http import Http
from tests.support.waiting import until

ROUNDS = 3
WRK = ["wrk", "-t1", "-c32", "-d2s"]


def figures(agents):
    agent = agents.start(base={})
    # The count of scrapes is the last series to appear.
    until(lambda: agent.metric("gpunode_http_requests_total", route="GET /metrics"))
    text = scrape(agent.url)
    expected = samples(text)
    ours, theirs = [], []
    with node_exporter(agent.root / "peer", text) as peer_url:
        for _ in range(ROUNDS):  # in turns, so that a busy spell on the machine slows both
            ours.append(scrapes_a_second(agent.url))
            theirs.append(scrapes_a_second(peer_url))
            assert samples(scrape(peer_url)) == expected, "node_exporter serves other samples"
            # The agent's values move: its counters, and the sample's age.
            assert samples(scrape(agent.url)).keys() == expected.keys(), "the series changed"
    yield Figure(
        f"Scrapes of {len(expected)} samples, `{' '.join(WRK)}` (median of {ROUNDS})",
        median(ours),
        "a second",
        peer=(node_exporter_version(), median(theirs)),
    )
    ratio = median(our / their for our, their in zip(ours, theirs, strict=True))
    yield Figure("Scrape rate against node_exporter's", ratio, "times", at_least=20)


def scrape(url):
    answer = Http(url).get("/metrics")
    assert answer.status == 200, answer
    return answer.content.decode()


def samples(text):
    """Leaves out the few that node_exporter always adds about itself."""
    return {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("gpunode_")
    }


def scrapes_a_second(url):
    report = subprocess.check_output([*WRK, f"{url}/metrics"], text=True, timeout=30)
    # wrk prints these lines only if they count something, and exits with 0 all the same.
    assert not re.search("Socket errors|Non-2xx", report), report
    return float(re.search(r"Requests/sec: +(\S+)", report)[1])


@contextmanager
def node_exporter(folder, text):
    """Yields its URL."""
    folder.mkdir()
    (folder / "gpunode.prom").write_text(text)
    command = [
        "prometheus-node-exporter",
        "--web.listen-address=127.0.0.1:0",
        "--web.disable-exporter-metrics",
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={folder}",
    ]
    log_file = folder / "log"
    with log_file.open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            listening = until(lambda: re.search(r"address=(\S+)\n", log_file.read_text()))
            yield f"http://{listening[1]}"
        finally:
            process.kill()


def node_exporter_version():
    banner = subprocess.check_output(
        ["prometheus-node-exporter", "--version"], stderr=subprocess.STDOUT, text=True, timeout=30
    )
    return "node_exporter " + re.search(r"version (\S+)", banner)[1]
