"""SharePods beside a ReplicaSet, on a real control plane with no kubelet.

The scheduler and the controller manager run without their usual limit on requests a second,
which would otherwise be all that the ReplicaSet's time shows.
"""

import json
import time
from contextlib import closing
from functools import partial

from tests.bench.figure import Figure, compare
from tests.bench.subjects.memory import MIB, resident_bytes
from tests.support import netns
from tests.support.waiting import until
from tests.system.kube import CLAIMS, PODS, SHAREPODS, SLICES, ControlPlane, sharepod
from tests.system.pod_starter import PodStarter

REPLICAS, ROUNDS, SCALE_UPS = 100, 5, 7
SHARE = {"gpu_request": 0.05, "gpu_mem": "1Gi"}
REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"


def figures(agents):
    network, agent = netns.isolate(), agents.start(base={})
    with ControlPlane(agent.root / "kube", network) as kube:
        kube.add_node("n1")
        places = ["--root", agent.root, "--kubelet-dir", agent.root / "kubelet"]
        programs = {
            "plugin": kube.start_gpunode("plugin", "--node-name", "n1", *places),
            "controller": kube.start_gpunode("controller"),
        }
        until(lambda: kube.items(SLICES) and "leading" in kube.log("gpunode-controller"))
        ours = sharepod("ours", SHARE, replicas=REPLICAS)
        theirs = replica_set(kube)
        rounds = [
            (bind(kube, SHAREPODS, ours), bind(kube, REPLICA_SETS, theirs)) for _ in range(ROUNDS)
        ]
        yield from compare(f"Binding {REPLICAS} replicas", rounds, "s", "a ReplicaSet", at_most=1.2)
        with PodStarter(kube, pause=0.01):
            for name, prewarm in (("warm", 1), ("cold", 0)):
                kube.create(SHAREPODS, sharepod(name, SHARE, replicas=0, prewarm=prewarm))
            rounds = [
                (scale_up(kube, "warm", n), scale_up(kube, "cold", n)) for n in range(SCALE_UPS)
            ]
        yield from compare("One more ready pod, from the prewarm pool", rounds, "ms", "a new pod")
        for name, process in programs.items():
            memory = resident_bytes([process.pid]) / MIB
            yield Figure(f"The {name}'s resident memory, after all that", memory, "MiB", at_most=60)


def replica_set(kube):
    amounts = {"requests": {"time": "50", "memory": "1Gi"}}
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpunode.io", "capacity": amounts}}
    config = [{"opaque": {"driver": "gpunode.io", "parameters": {"limit": 1}}}]
    claim = {"spec": {"devices": {"requests": [request], "config": config}}}
    kube.create(
        CLAIMS.replace("claims", "claimtemplates"), {"metadata": {"name": "t"}, "spec": claim}
    )
    pod = {
        "containers": [{"name": "main", "image": "work", "resources": {"claims": [{"name": "g"}]}}],
        "resourceClaims": [{"name": "g", "resourceClaimTemplateName": "t"}],
    }
    template = {"metadata": {"labels": {"app": "a"}}, "spec": pod}
    spec = {"replicas": REPLICAS, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    return {"metadata": {"name": "theirs"}, "spec": spec}


def bind(kube, path, body):
    taken = seconds_until(
        kube, "fieldSelector=spec.nodeName!%3D", REPLICAS, lambda: kube.create(path, body)
    )
    kube.api.delete(f"{path}/{body['metadata']['name']}")
    with PodStarter(kube):
        until(
            lambda: not kube.items(f"{PODS}?limit=1") and not kube.items(f"{CLAIMS}?limit=1"), 120
        )
    return taken


def scale_up(kube, name, count):
    running = "fieldSelector=status.phase%3DRunning&labelSelector="
    until(lambda: kube.items(f"{PODS}?{running}gpunode.io/role%3Dprewarm"))
    scale = partial(kube.patch, f"{SHAREPODS}/{name}/scale", {"spec": {"replicas": count + 1}})
    return 1000 * seconds_until(kube, f"{running}gpunode.io/sharepod%3D{name}", count + 1, scale)


def seconds_until(kube, query, count, act):
    """From `act` until `count` pods match. A watch, unlike polling, does not load the server."""
    with closing(events(kube, query)) as watch:
        next(watch)
        seen, began = set(), time.perf_counter()
        act()
        while len(seen) < count:
            if (event := next(watch)) and event["type"] == "ADDED":
                seen.add(event["object"]["metadata"]["uid"])
        return time.perf_counter() - began


def events(kube, query):
    """None at the start of each watch, as the server ends one that falls behind."""
    credentials = {"Authorization": f"Bearer {kube.api.token}"}
    while True:
        with closing(kube.api.connect()) as connection:
            # With no version, the server waits for its cache to reach etcd's, and may time out.
            connection.request(
                "GET", f"{PODS}?watch=1&resourceVersion=0&{query}", None, credentials
            )
            response = connection.getresponse()
            assert response.status == 200, response.read()
            yield None
            yield from map(json.loads, response)
