"""S3 clients for the endpoints in an order, and their errors in our words."""

import configparser
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from obstore.exceptions import BaseError
from obstore.store import S3Store

from gpunode import strict
from gpunode.buffers import places
from gpunode.buffers.transfer.order import Endpoint
from gpunode.errors import Error, Forbidden, Invalid, NotFound, Unavailable, explain

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config

_KINDS: dict[str, type[Error]] = {"401": Forbidden, "403": Forbidden, "404": NotFound}


class Key(NamedTuple):
    """An object, or a prefix. `name` has no slash at either end."""

    store: S3Store
    endpoint: str
    bucket: str
    name: str

    def __str__(self) -> str:
        return f"s3://{self.endpoint}/{self.bucket}/{self.name}"

    def join(self, below: str) -> "Key":
        return self._replace(name=f"{self.name}/{below}" if self.name else below)


class Buckets:
    def __init__(self, endpoints: dict[str, Endpoint]) -> None:
        """Reads every credential now, while it can. A fault counts only if its endpoint is used."""
        self._endpoints = endpoints
        self._stores: dict[tuple[str, str], S3Store] = {}
        self._credentials: dict[str, S3Config] = {}
        self._faults: dict[str, str] = {}
        self._authorities = _read_authorities()
        for name, endpoint in endpoints.items():
            try:
                self._credentials[name] = _read_credentials(endpoint.credentials_file)
            except Unavailable as error:
                self._faults[name] = f"buffers.s3.{name}.credentials_file: {error.detail}"

    def find(self, url: str) -> Key:
        found = places.s3_object(url)
        assert found
        name, bucket = found.endpoint, found.bucket
        if (endpoint := self._endpoints.get(name)) is None:
            hint = f"; {strict.suggest(name, list(self._endpoints))}" if self._endpoints else ""
            raise Forbidden(f"{url}: this user may use no S3 endpoint called {name}{hint}")
        if endpoint.buckets is not None and bucket not in endpoint.buckets:
            raise Forbidden(f"{url}: the bucket {bucket} is not in buffers.s3.{name}.buckets")
        if name not in self._credentials:
            raise Unavailable(f"{url}: {self._faults[name]}")
        if (name, bucket) not in self._stores:
            keys = self._credentials[name]
            self._stores[name, bucket] = _connect(endpoint, bucket, keys, self._authorities)
        return Key(self._stores[name, bucket], name, bucket, found.key.strip("/"))

    @contextmanager
    def asking(self, verb: str, key: Key) -> Iterator[None]:
        """After one outage the endpoint is left alone, or each file would wait it out again."""
        if key.endpoint in self._faults:
            raise Unavailable(self._faults[key.endpoint])
        try:
            yield
        except (BaseError, FileNotFoundError, ValueError) as error:
            kind, cause = _diagnose(str(error), is_about_name=isinstance(error, ValueError))
            failure = kind(f"cannot {verb} {key}: {cause}")
            if kind is Unavailable and not re.match(r"the server answered 4", cause):
                self._faults.setdefault(key.endpoint, failure.detail)
            raise failure from None


def _diagnose(text: str, *, is_about_name: bool) -> tuple[type[Error], str]:
    """obstore has one exception type for most failures, with the facts in its text."""
    summary, _, debug = text.partition("\n\nDebug source:")
    if status := re.search(r"status code: ((\d{3})[^:]*)", summary):
        if status[2] == "412":
            return Unavailable, f"the server answered {status[1]}: the object has just changed"
        code = re.search(r"<Code>(\w+)</Code>", summary)
        cause = f"the server answered {status[1]}" + (f" ({code[1]})" if code else "")
        return _KINDS.get(status[2], Unavailable), cause
    if name := re.search(r'Path "(.*?)"(?::| contained)', summary, re.DOTALL):
        return Invalid, (
            f"the key {name[1]!r:.300} has an empty, '.' or '..' segment, or a control character"
        )
    if is_about_name:
        return Invalid, "an object's key must be UTF-8"
    # The innermost cause, such as "Connection refused", is only in the part for debugging.
    causes = re.findall(r'message: "(.+)"|\b(TimedOut|IncompleteBody|UnknownIssuer)\b', debug)
    cause = "".join(causes[-1]) if causes else " ".join(summary.split())[-300:]
    return Unavailable, f"the endpoint is out of reach: {cause}"


def _connect(
    endpoint: Endpoint, bucket: str, credentials: "S3Config", authorities: "ClientConfig"
) -> S3Store:
    patience = timedelta(seconds=endpoint.patience)
    return S3Store(
        bucket,
        config={"endpoint": endpoint.url.rstrip("/"), "region": endpoint.region, **credentials},
        client_options={
            "allow_http": endpoint.url.startswith("http://"),
            "read_timeout": 3 * patience,
            "timeout": timedelta(hours=1),
            **authorities,
        },
        retry_config={
            "max_retries": 100,
            "retry_timeout": patience,
            "backoff": {
                "init_backoff": patience / 200,
                "max_backoff": patience / 5,
                "base": 3,
            },
        },
    )


def _read_authorities() -> "ClientConfig":
    """The system's store is open to all users, but a site's own file may not be."""
    try:
        return {"root_certificate": Path(os.environ.pop("SSL_CERT_FILE")).read_bytes()}
    except (KeyError, OSError):
        return {}


def _read_credentials(path: str | None) -> "S3Config":
    """With no file, requests are unsigned. Otherwise obstore would ask the cloud for a role."""
    if path is None:
        return {"skip_signature": True}
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(Path(path).read_text(encoding="utf-8-sig"))
        profile = parser["default"]
        keys: S3Config = {
            "access_key_id": profile["aws_access_key_id"],
            "secret_access_key": profile["aws_secret_access_key"],
        }
    except OSError as error:
        raise Unavailable(explain(error)) from None
    except (configparser.Error, KeyError, UnicodeError):  # their messages would quote the secret
        raise Unavailable(
            f"{path} needs a [default] section with aws_access_key_id and aws_secret_access_key"
        ) from None
    if token := profile.get("aws_session_token"):
        keys["session_token"] = token
    return keys
