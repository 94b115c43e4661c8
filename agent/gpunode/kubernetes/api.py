"""The API server, spoken to in plain JSON.

lightkube finds the server and signs in. Its typed client has neither preconditions on a delete
nor deadlines on a watch, and both are needed here.
"""

import random
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx2 as httpx
import msgspec
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter

from gpunode.errors import Invalid, Unavailable, explain
from gpunode.kubernetes import decoding

Object = dict[str, Any]

_DEADLINE_SECONDS = 15
_WATCH_SECONDS = 240
_PAGE = 200


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        base = f"/apis/{self.api_version}" if "/" in self.api_version else "/api/v1"
        place = f"{base}/namespaces/{namespace}" if namespace else base
        return f"{place}/{self.plural}/{name}" if name else f"{place}/{self.plural}"


CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
EVENT = Kind("v1", "Event", "events")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
SHARE_POD = Kind("gpunode.io/v1", "SharePod", "sharepods")


class KubeError(Unavailable):
    """`status` is None where no answer came, so a write may or may not have happened."""

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status


class Cluster:
    def __init__(self, kubeconfig: Path | None) -> None:
        """Without a file: the pod's service account, or else $KUBECONFIG or ~/.kube/config."""
        try:
            found = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
            options = client_adapter.ConnectionParams(timeout=httpx.Timeout(_DEADLINE_SECONDS))
            if (current := found.get()) is None:
                raise ConfigError("it has no current context")
            self._http = client_adapter.AsyncClient(current, options)
        except (
            ConfigError,
            OSError,
            yaml.YAMLError,
            LookupError,
            TypeError,
            AttributeError,
        ) as error:
            cause = " ".join(explain(error).split())
            raise Invalid(
                f"cannot use the kubeconfig: {cause}; name one with --kubeconfig"
            ) from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def version(self) -> tuple[int, int]:
        major, minor = (await self._send("GET", "/version"))["gitVersion"].split(".")[:2]
        return int(major.lstrip("v")), int(minor)

    async def find(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        with tolerating(404):
            return await self._send("GET", kind.path(namespace, name))
        return None

    async def pages(
        self, kind: Kind, namespace: str | None = None, **query: str
    ) -> AsyncIterator[Object]:
        """A list as of one moment, in pieces that each have `items`."""
        token: str | None = ""
        while token is not None:
            paging = {"limit": str(_PAGE), "continue": token}
            page = await self._send("GET", kind.path(namespace), params=query | paging)
            yield page
            token = page["metadata"].get("continue") or None

    async def watch(
        self, kind: Kind, namespace: str | None, after: str, **query: str
    ) -> AsyncIterator[tuple[str, Object]]:
        """Ends by itself after some minutes, so that a dead connection cannot pass for quiet."""
        seconds = random.randint(_WATCH_SECONDS // 2, _WATCH_SECONDS)
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        timeout = httpx.Timeout(_DEADLINE_SECONDS, read=seconds + _DEADLINE_SECONDS)
        params = query | {"resourceVersion": after}
        with self._explaining():
            async with self._http.stream(
                "GET", kind.path(namespace), params=params, timeout=timeout
            ) as response:
                if response.is_error:
                    raise _refusal(response.status_code, await response.aread())
                async for line in decoding.lines(response.aiter_bytes()):
                    event = decoding.decode(line)
                    if event["type"] == "ERROR":
                        raise KubeError(event["object"]["message"], event["object"]["code"])
                    yield event["type"], event["object"]

    async def create(self, kind: Kind, body: Object, *, dry_run: bool = False) -> Object:
        path = kind.path(body["metadata"].get("namespace"))
        params = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self._send("POST", path, _typed(kind, body), params=params)

    async def replace(self, kind: Kind, body: Object) -> Object:
        """It is refused with 409 if the object has changed since `metadata.resourceVersion`."""
        path = kind.path(body["metadata"].get("namespace"), body["metadata"]["name"])
        return await self._send("PUT", path, _typed(kind, body))

    async def patch(
        self, kind: Kind, namespace: str | None, name: str, change: Object | list[Object]
    ) -> Object:
        """A dict is a merge patch, and a list a JSON patch. `name` may end in a subresource."""
        style = "merge" if isinstance(change, dict) else "json"
        path, content_type = kind.path(namespace, name), f"application/{style}-patch+json"
        return await self._send("PATCH", path, change, content_type=content_type)

    async def delete(self, kind: Kind, namespace: str | None, name: str, **expected: str) -> Object:
        """`expected` may give the `uid` and the `resourceVersion` that the object must have."""
        return await self._send("DELETE", kind.path(namespace, name), {"preconditions": expected})

    async def _send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        content = None if body is None else msgspec.json.encode(body)
        with self._explaining():
            response = await self._http.request(
                method, path, params=params, content=content, headers={"Content-Type": content_type}
            )
            if response.is_error:
                raise _refusal(response.status_code, response.content)
            return decoding.decode(response.content)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, OSError, ConfigError, msgspec.DecodeError) as error:
            raise KubeError(f"cannot reach {self._http.base_url}: {explain(error)}") from error


@contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    try:
        yield
    except KubeError as error:
        if error.status not in statuses:
            raise


def _typed(kind: Kind, body: Object) -> Object:
    return {"apiVersion": kind.api_version, "kind": kind.name, **body}


def _refusal(status: int, content: bytes) -> KubeError:
    try:
        return KubeError(msgspec.json.decode(content)["message"], status)
    except (msgspec.DecodeError, KeyError, TypeError):
        return KubeError(f"the API server answered {status}", status)
