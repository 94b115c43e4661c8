"""The objects and patches that the controller writes. All pure."""

import copy
from datetime import UTC, datetime

import msgspec

from gpunode.kubernetes import names
from gpunode.kubernetes.api import POD, SHARE_POD, Kind, Object
from gpunode.kubernetes.controller import views
from gpunode.kubernetes.controller.placement import OpenClaim
from gpunode.kubernetes.controller.replicas import CreatePod, Relabel
from gpunode.kubernetes.controller.views import Named, SharePod
from gpunode.kubernetes.controller.wishes import Wish
from gpunode.shares.record import WHOLE

_CLAIM = "gpunode-share"  # as the pod's containers name it


def pod(owner: SharePod, wish: Wish, new: CreatePod) -> Object:
    spec = copy.deepcopy(wish.pod_spec)
    labels, annotations = _marks(wish, new.is_spare)
    if wish.share:
        annotations[views.SHARE_ANNOTATION] = _text(wish.share)
        _add(spec, "resourceClaims", {"name": _CLAIM, "resourceClaimName": new.name})
        for container in (*spec["containers"], *(spec.get("initContainers") or [])):
            _add(_section(container, "resources"), "claims", {"name": _CLAIM})
        if node := spec.pop("nodeName", None):
            _require_node(spec, node)
    metadata = {
        "namespace": owner.namespace,
        "name": new.name,
        "labels": labels | {views.TEMPLATE_LABEL: wish.template},
        "annotations": annotations,
        "ownerReferences": [
            _reference(SHARE_POD, owner) | {"controller": True, "blockOwnerDeletion": True}
        ],
    }
    return {"metadata": metadata, "spec": spec}


def new_labels(wish: Wish, change: Relabel) -> Object:
    labels, annotations = _marks(wish, change.is_spare)
    dropped = {*change.pod.given_labels, *wish.labels} - {views.TEMPLATE_LABEL}
    patch = {"labels": dict.fromkeys(dropped) | labels, "annotations": annotations}
    return {"metadata": {"uid": change.pod.uid, **patch}}


def claim(new: OpenClaim) -> Object:
    amounts = {names.TIME: str(new.share.request), names.MEMORY: str(new.memory)}
    exactly: Object = {"deviceClassName": names.DEVICE_CLASS, "capacity": {"requests": amounts}}
    if new.expression:
        exactly["selectors"] = [{"cel": {"expression": new.expression}}]
    opaque = {"driver": names.DRIVER, "parameters": {"limit": new.share.limit / WHOLE}}
    metadata = {
        "namespace": new.pod.namespace,
        "name": new.pod.name,
        "annotations": {views.SHARE_ANNOTATION: _text(new.share)},
        "ownerReferences": [_reference(POD, new.pod) | {"controller": True}],
    }
    devices = {"requests": [{"name": "gpu", "exactly": exactly}], "config": [{"opaque": opaque}]}
    return {"metadata": metadata, "spec": {"devices": devices}}


def event(owner: SharePod, kind: str, reason: str, message: str, now: float) -> Object:
    return {
        "metadata": {"namespace": owner.namespace, "generateName": f"{owner.name[:200]}-"},
        "involvedObject": _reference(SHARE_POD, owner) | {"namespace": owner.namespace},
        "type": kind,
        "reason": reason,
        "message": message[:1000],
        "source": {"component": "gpunode-controller"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }


def timestamp(now: float) -> str:
    return f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _marks(wish: Wish, is_spare: bool) -> tuple[dict[str, str], dict[str, str]]:
    given = wish.labels_of(is_spare=is_spare)
    labels = {key: value for key, value in given.items() if key != views.TEMPLATE_LABEL}
    labels[views.ROLE_LABEL] = views.SPARE if is_spare else views.ACTIVE
    return labels, {views.GIVEN_ANNOTATION: _text(sorted(given))}


def _require_node(spec: Object, node: str) -> None:
    """A pod with a nodeName skips the scheduler, so its claim would never be allocated."""
    affinity = _section(_section(spec, "affinity"), "nodeAffinity")
    required = _section(affinity, "requiredDuringSchedulingIgnoredDuringExecution")
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    for term in required["nodeSelectorTerms"]:
        _add(term, "matchFields", {"key": "metadata.name", "operator": "In", "values": [node]})


def _section(parent: Object, key: str) -> Object:
    section: Object = parent.get(key) or {}
    parent[key] = section
    return section


def _add(parent: Object, key: str, item: Object) -> None:
    parent[key] = [*(parent.get(key) or []), item]


def _reference(kind: Kind, target: Named) -> Object:
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "name": target.name,
        "uid": target.uid,
    }


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()
