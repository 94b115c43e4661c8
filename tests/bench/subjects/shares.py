"""GPU shares on the simulated card. GPU time is the simulator's own count, not the limiter's."""

import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

from tests.bench.figure import Figure

SOURCE = Path(__file__).parents[1] / "programs/workload.c"
WARM_UP, SECONDS = 1, 6
# Each job: its request, its kernels' microseconds, and after how many it synchronises (0: never).
MIXES = {
    "30/70, kernels of 5 ms and 50 µs": [(0.3, 5000, 0), (0.7, 50, 0)],
    "30/70, a sync after each 300 µs and 3 ms kernel": [(0.3, 300, 1), (0.7, 3000, 1)],
    "20/30/50, kernels of 20 ms, 100 µs and 2 ms": [
        (0.2, 20_000, 0),
        (0.3, 100, 0),
        (0.5, 2000, 10),
    ],
}


def figures(agents):
    card = Card(agents.start(base={}))
    for name, jobs in MIXES.items():
        got = card.fractions([({"request": request}, *kernels) for request, *kernels in jobs])
        parts = [100 * fraction / sum(got) for fraction in got]
        worst = max(abs(part - 100 * job[0]) for part, job in zip(parts, jobs, strict=True))
        split = "/".join(f"{part:.1f}" for part in parts)
        yield Figure(f"Shares of {name}: {split}, off by", worst, "points", at_most=3)
        yield Figure("The card was busy", 100 * sum(got), "%", at_least=90)
    (alone,) = card.fractions([({"request": 0.3}, 1000, 0)])
    yield Figure("A lone share of 0.3 gets", 100 * alone, "%", at_least=95)
    (held,) = card.fractions([({"request": 0.1, "limit": 0.4}, 1000, 0)])
    yield Figure(
        f"A limit of 0.4 gives {held:.3f}, off by", abs(100 * held - 40), "points", at_most=3
    )
    yield from _bursts(card)
    yield from _call_costs(card)
    yield _grant_cost(card.agent)


class Card:
    def __init__(self, agent):
        self.agent, self.program = agent, agent.root / "workload"
        self.plain = {"LD_LIBRARY_PATH": agent.read("/v1/driver")["host_path"] + "/lib64"}
        library = f"{self.plain['LD_LIBRARY_PATH']}/libcuda.so.1"
        subprocess.run(["cc", "-O2", SOURCE, library, "-o", self.program], check=True)

    @contextmanager
    def shares(self, *specs):
        """Yields each one's environment."""
        paths = [f"/v1/shares/s{number}" for number in range(len(specs))]
        made = [
            self.agent.socket.put(p, s | {"gpu": 0}).json for p, s in zip(paths, specs, strict=True)
        ]
        assert all(share["status"]["enforcement"]["time"] == "enforced" for share in made), made
        yield [share["status"]["env"] for share in made]
        for path in paths:
            assert self.agent.socket.delete(path).status == 204

    def start(self, env, *arguments):
        return subprocess.Popen(
            [self.program, *map(str, arguments)], env=env, stdout=subprocess.PIPE
        )

    def fractions(self, jobs):
        with self.shares(*(spec for spec, *_ in jobs)) as envs:
            start = time.monotonic() + WARM_UP
            running = [
                self.start(env, "run", *kernels, start, start + SECONDS)
                for env, (_, *kernels) in zip(envs, jobs, strict=True)
            ]
            return [_numbers(process)[0] for process in running]


def _numbers(process):
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    return [float(word) for word in output.split()]


def _bursts(card):
    with (
        card.shares({"request": 0.7}, {"request": 0.3}) as (busy, bursty),
        card.start(busy, "run", 1000, 0, 0, time.monotonic() + 60) as neighbour,
    ):
        delays = _numbers(card.start(bursty, "bursts", 100))
        neighbour.kill()
    yield Figure("A bursty share waits beside a busy one (median)", median(delays), "ms")
    yield Figure("A bursty share waits beside a busy one (p99)", quantiles(delays, n=100)[98], "ms")


def _call_costs(card):
    with card.shares({"request": 0.5}) as (limited,):
        runs = [(card.plain, "launches"), (card.plain, "followed"), (limited, "launches")]
        runs += [(limited, "allocations", 10), (limited, "allocations", 10_000)]
        rounds = [[_numbers(card.start(*run))[0] for run in runs] for _ in range(5)]
    plain, followed, hooked, few, many = map(median, zip(*rounds, strict=True))
    yield Figure("A launch", hooked, "ns", peer=("without the limiter", plain), at_most=plain + 100)
    yield Figure("With no limiter, but the three driver calls that it makes", followed, "ns")
    yield Figure(
        "Alloc and free with 10,000 live", many, "ns", peer=("with 10", few), at_most=1.2 * few
    )


def _grant_cost(agent):
    api, times = agent.socket, []
    for number in range(1010):
        start = time.perf_counter()
        assert api.put(f"/v1/shares/g{number}", {"request": 0.005}).status == 201
        times.append(1000 * (time.perf_counter() - start))
    early, late = median(times[90:110]), median(times[990:1010])
    return Figure("The 1,000th grant", late, "ms", peer=("the 100th", early), at_most=2 * early)
