"""Decides which pods a SharePod gains, loses, promotes and demotes. A pure function."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gpunode.kubernetes.controller.views import ROLE_LABEL, TEMPLATE_LABEL, Pod, SharePod
from gpunode.kubernetes.controller.wishes import Wish, shorten

_MAX_NAME = 47  # with the template and a number, a pod's name is still a whole host name
_LOST_POD_REST = 10  # seconds from its creation, or one that fails at once would spin


@dataclass(frozen=True)
class CreatePod:
    name: str
    is_spare: bool


@dataclass(frozen=True)
class DeletePod:
    pod: Pod
    why: str


@dataclass(frozen=True)
class Relabel:
    pod: Pod
    is_spare: bool


@dataclass(frozen=True)
class TryPod:
    """Asks the API server whether it would make the pod."""

    new: CreatePod


Change = CreatePod | DeletePod | Relabel | TryPod


def plan(
    owner: SharePod, wish: Wish, pods: Sequence[Pod], claims: Collection[str], now: float
) -> list[Change]:
    """`claims` are the names of the namespace's claims, which a new pod must not meet."""
    changes: list[Change] = []
    current, outdated = [], []
    for pod in sorted(pods, key=_worth, reverse=True):
        if pod.is_leaving:
            continue
        if pod.is_lost and now >= pod.created + _LOST_POD_REST:
            changes.append(
                DeletePod(pod, "it has failed" if pod.phase == "Failed" else "it has ended")
            )
        elif pod.template == wish.template:
            current.append(pod)
        elif pod.is_ready and not pod.is_spare:
            outdated.append(pod)
        else:
            changes.append(DeletePod(pod, "it is of an earlier spec"))

    kept = _outdated_to_keep(wish, current)
    changes += [DeletePod(pod, "it is of an earlier spec") for pod in outdated[kept:]]
    changes += [Relabel(pod, False) for pod in outdated[:kept] if _is_mislabelled(pod, wish, False)]
    wanted = wish.replicas - len(outdated[:kept])

    active, rest = current[:wanted], current[wanted:]
    poolable = (pod for pod in rest if pod.is_spare or (pod.node and not pod.has_ended))
    spare = sorted(poolable, key=_worth_as_spare, reverse=True)[: wish.prewarm]
    pooled = {pod.uid for pod in spare}
    changes += [Relabel(pod, False) for pod in active if _is_mislabelled(pod, wish, False)]
    changes += [Relabel(pod, True) for pod in spare if _is_mislabelled(pod, wish, True)]
    changes += [DeletePod(pod, "it is one too many") for pod in rest if pod.uid not in pooled]

    # A spare pod must not take the room that a replica still waits for.
    is_served = len(active) == wanted and all(pod.node for pod in active)
    roles = [False] * (wanted - len(active)) + [True] * (wish.prewarm - len(spare)) * is_served
    names = _free_names(owner, wish, {pod.name for pod in pods}, claims)
    return changes + [CreatePod(next(names), is_spare) for is_spare in roles]


def trial(wish: Wish, changes: Sequence[Change]) -> TryPod | None:
    """What must pass before the changes, lest a typo in the spec cost the pods that run."""
    if not any(isinstance(c, DeletePod) and c.pod.template != wish.template for c in changes):
        return None
    return next((TryPod(change) for change in changes if isinstance(change, CreatePod)), None)


def _outdated_to_keep(wish: Wish, current: Sequence[Pod]) -> int:
    """A quarter may be missing at a time. A full cluster would have no room for a surge."""
    must_be_ready = wish.replicas - max(wish.replicas // 4, 1)
    return max(must_be_ready - sum(pod.is_ready for pod in current), 0)


def _worth(pod: Pod) -> tuple[object, ...]:
    """A pod that has a place beats one that has none. Otherwise, roles stay as they are."""
    return pod.node is not None, not pod.is_spare, *_progress(pod)


def _worth_as_spare(pod: Pod) -> tuple[object, ...]:
    return pod.node is not None, pod.is_spare, *_progress(pod)


def _progress(pod: Pod) -> tuple[object, ...]:
    return pod.is_ready, pod.phase == "Running", -pod.created, -len(pod.name), pod.name


def _is_mislabelled(pod: Pod, wish: Wish, is_spare: bool) -> bool:
    wanted = wish.labels_of(is_spare=is_spare)
    ours = {*pod.given_labels, *wish.labels} - {ROLE_LABEL, TEMPLATE_LABEL}
    return pod.is_spare != is_spare or any(pod.labels.get(k) != wanted.get(k) for k in ours)


def _free_names(
    owner: SharePod, wish: Wish, pods: Collection[str], claims: Collection[str]
) -> Iterator[str]:
    """Never random: a request that is made twice, even by two controllers, makes one pod."""
    stem = f"{shorten(owner.name, _MAX_NAME)}-{wish.template}"
    names = (f"{stem}-{number}" for number in itertools.count())
    return (name for name in names if name not in pods and name not in claims)
