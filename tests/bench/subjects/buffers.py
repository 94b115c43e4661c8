"""A buffer's whole life, with nothing to copy, among a thousand others beside a hundred."""

import time

from tests.bench.figure import compare

FEW, MANY, ROUNDS = 100, 1000, 30
SPEC = {"uid": 65534, "gid": 65534, "size": "1M"}
LIFE = [
    ("PUT", "", SPEC),
    ("POST", "/begin", None),
    ("POST", "/stage-out", None),
    ("DELETE", "", None),
]


def figures(agents):
    pools = {"default": {"kind": "directory", "capacity": "10GiB"}}
    apis = {count: agents.start(base={}, pools=pools).socket for count in (MANY, FEW)}
    for count, api in apis.items():
        for number in range(count):
            assert api.put(f"/v1/buffers/b{number}?wait=60", SPEC).status == 201
    rounds = [[life(api) for api in apis.values()] for _ in range(ROUNDS)]
    name = f"A buffer's four requests, among {MANY:,}"
    yield from compare(name, rounds, "ms", f"among {FEW}", at_most=2)


def life(api):
    began = time.perf_counter()
    for method, verb, body in LIFE:
        assert api.request(method, f"/v1/buffers/job{verb}?wait=60", body).status in (200, 201, 204)
    return 1000 * (time.perf_counter() - began)
