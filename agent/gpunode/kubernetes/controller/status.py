"""A SharePod's status, as its pods and claims stand. A pure function."""

from collections.abc import Mapping, Sequence

from gpunode.kubernetes.api import Object
from gpunode.kubernetes.controller import objects
from gpunode.kubernetes.controller.views import Claim, Pod, SharePod
from gpunode.kubernetes.usage import ClaimUsage

Verdict = tuple[bool, str, str]  # whether a condition holds, its reason and its message


def describe(
    owner: SharePod,
    pods: Sequence[Pod],
    claims: Mapping[str, Claim],
    usage: Mapping[str, ClaimUsage],
    refusal: str | None,
    now: float,
) -> Object:
    """`claims` are by name and `usage` by claim uid. `refusal` is why its last write failed."""
    pods = sorted((pod for pod in pods if not pod.is_leaving), key=lambda pod: pod.name)
    active = [pod for pod in pods if not pod.is_spare]
    ready = sum(pod.is_ready for pod in active)
    nodes = {pod.name: pod.node for pod in pods if pod.node}
    held = {name: claims[name] for name in nodes if name in claims}
    gpus = {name: claim.grants[0].gpu for name, claim in held.items() if claim.grants}
    template = owner.wish and owner.wish.template
    verdicts = _verdicts(owner, active, claims, refusal)
    return {
        "observedGeneration": owner.generation,
        "selector": str(owner.wish.selector) if owner.wish else owner.status.get("selector", ""),
        "replicas": len(active),
        "readyReplicas": ready,
        "availableReplicas": ready,
        "updatedReplicas": sum(pod.template == template for pod in active),
        "prewarmPool": [pod.name for pod in pods if pod.is_spare],
        "pod2node": nodes,
        "boundDeviceIDs": gpus,
        "node2Id": [
            {"node": node, "gpu": gpu}
            for node, gpu in sorted({(nodes[name], gpu) for name, gpu in gpus.items()})
        ],
        "usage": {name: _usage(usage[c.uid]) for name, c in held.items() if c.uid in usage},
        "conditions": [_condition(owner, kind, found, now) for kind, found in verdicts.items()],
    }


def failure(status: Object) -> tuple[str, str] | None:
    """The reason and the message of what stops the SharePod."""
    found = (c for c in status.get("conditions", []) if c["type"] == "ReplicaFailure")
    return next(((c.get("reason"), c.get("message")) for c in found), None)


def _verdicts(
    owner: SharePod, active: Sequence[Pod], claims: Mapping[str, Claim], refusal: str | None
) -> dict[str, Verdict]:
    if owner.wish is None:
        return {
            "ReplicaFailure": (True, "InvalidSpec", str(owner.complaint)),
            "Ready": (False, "InvalidSpec", str(owner.complaint)),
        }
    wanted, template = owner.wish.replicas, owner.wish.template
    ready = sum(pod.is_ready and pod.template == template for pod in active)
    unplaced = [pod for pod in active if not pod.node]
    unclaimed = sum(pod.share is not None and pod.name not in claims for pod in unplaced)
    waiting = f"{len(unplaced)} pods have no node; `kubectl describe pod` says why"
    if unclaimed:
        waiting = f"{unclaimed} pods wait for a card that has room and suits their tags"
    counted = f"{ready} of {wanted} replicas are ready and up to date"
    failure = {"ReplicaFailure": (True, "Refused", refusal)} if refusal else {}
    return failure | {
        "Scheduled": (False, "Waiting", waiting) if unplaced else (True, "AllScheduled", ""),
        "Ready": (ready >= wanted, "AllReady" if ready >= wanted else "NotAllReady", counted),
    }


def _condition(owner: SharePod, kind: str, verdict: Verdict, now: float) -> Object:
    holds, reason, message = verdict
    before = (
        c.get("lastTransitionTime")
        for c in owner.status.get("conditions", [])
        if (c["type"], c["status"]) == (kind, str(holds))
    )
    return {
        "type": kind,
        "status": str(holds),
        "reason": reason,
        "message": message,
        "observedGeneration": owner.generation,
        "lastTransitionTime": next(before, None) or objects.timestamp(now),
    }


def _usage(used: ClaimUsage) -> Object:
    known = {"gpu": used.gpu, "totalMemoryBytes": used.memory}
    return {name: value for name, value in known.items() if value is not None}
