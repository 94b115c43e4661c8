"""When the API's certificates are valid. The ssl module can tell that only of a peer's."""

import base64
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from gpunode.conditions import Condition
from gpunode.config import ApiConfig
from gpunode.errors import Invalid

WARNING_DAYS = 14

_PEM = re.compile(rb"-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----(.*?)-----END", re.DOTALL)
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


class _Validity(NamedTuple):
    start: float
    end: float


def expiries(config: ApiConfig) -> dict[str, float]:
    """Blocks. In Unix seconds, by config key."""
    return {key: validity.end for key, validity in _validities(config).items()}


def require_valid_if_new(config: ApiConfig, old_expiries: Mapping[str, float]) -> None:
    """Blocks. One that is in force already must not hold up the renewal of another."""
    for key, (start, end) in _validities(config).items():
        if end == old_expiries.get(key):
            continue
        if end <= time.time():
            raise Invalid(f"api.{key} expired on {_moment(end)}; renew it, and reload")
        if start > time.time():
            raise Invalid(f"api.{key} is not valid until {_moment(start)}; reload then")


def conditions(expiry_by_key: Mapping[str, float]) -> list[Condition]:
    found = []
    for key, expiry in expiry_by_key.items():
        when = f"{_moment(expiry)}; renew it, and reload"
        if expiry <= time.time():
            found.append(Condition("certificate_expired", f"api.{key} expired on {when}"))
        elif expiry <= time.time() + WARNING_DAYS * 86400:
            found.append(Condition("certificate_expiring", f"api.{key} expires on {when}"))
    return found


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _validities(config: ApiConfig) -> dict[str, _Validity]:
    """A chain is valid while every link is, and a set of CAs, an old and a new, while any is."""
    found = {}
    if config.tls_cert:
        starts, ends = zip(*_read(config.tls_cert), strict=True)
        found["tls_cert"] = _Validity(max(starts), min(ends))
    if config.tls_client_ca:
        starts, ends = zip(*_read(config.tls_client_ca), strict=True)
        found["tls_client_ca"] = _Validity(min(starts), max(ends))
    return found


def _read(path: Path) -> list[_Validity]:
    try:
        if found := [_parse(base64.b64decode(text)) for text in _PEM.findall(path.read_bytes())]:
            return found
    except (ValueError, IndexError, StopIteration):
        pass
    raise Invalid(f"{path} does not hold certificates in PEM")


def _parse(der: bytes) -> _Validity:
    """RFC 5280, 4.1: the validity follows the version, serial, algorithm and issuer."""
    _, certificate = next(_members(der))
    _, signed = next(_members(certificate))
    _, validity = [member for member in _members(signed) if member[0] != _VERSION_TAG][3]
    start, end = (_seconds(tag, text) for tag, text in _members(validity))
    return _Validity(start, end)


def _seconds(tag: int, text: bytes) -> float:
    century = b"" if tag != _UTC_TIME_TAG else b"20" if text < b"50" else b"19"
    return datetime.strptime((century + text).decode(), "%Y%m%d%H%M%S%z").timestamp()


def _members(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        start, length = 2, data[1]
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(data[2:start])
        yield data[0], data[start : start + length]
        data = data[start + length :]
