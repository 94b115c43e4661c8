"""When the API's certificates expire. The ssl module can tell that only of a peer's."""

import base64
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from gpunode.conditions import Condition
from gpunode.config import ApiConfig
from gpunode.errors import Invalid

WARNING_DAYS = 14

_PEM = re.compile(rb"-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----(.*?)-----END", re.DOTALL)
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


def expiries(config: ApiConfig) -> dict[str, float]:
    """Blocks. In Unix seconds, by config key.

    A chain ends when any link does, and a set of CAs, such as an old and a new one, when all do.
    """
    files = {"tls_cert": (config.tls_cert, min), "tls_client_ca": (config.tls_client_ca, max)}
    return {key: pick(_read(path)) for key, (path, pick) in files.items() if path}


def conditions(expiry_by_key: Mapping[str, float]) -> list[Condition]:
    found = []
    for key, expiry in expiry_by_key.items():
        when = f"{datetime.fromtimestamp(expiry, UTC):%Y-%m-%d %H:%M} UTC; renew it, and reload"
        if expiry <= time.time():
            found.append(Condition("certificate_expired", f"api.{key} expired on {when}"))
        elif expiry <= time.time() + WARNING_DAYS * 86400:
            found.append(Condition("certificate_expiring", f"api.{key} expires on {when}"))
    return found


def _read(path: Path) -> list[float]:
    try:
        if ends := [_not_after(base64.b64decode(text)) for text in _PEM.findall(path.read_bytes())]:
            return ends
    except (ValueError, IndexError, StopIteration):
        pass
    raise Invalid(f"{path} does not hold certificates in PEM")


def _not_after(der: bytes) -> float:
    """RFC 5280, 4.1: the validity follows the version, serial, algorithm and issuer."""
    _, certificate = next(_members(der))
    _, signed = next(_members(certificate))
    _, validity = [member for member in _members(signed) if member[0] != _VERSION_TAG][3]
    tag, text = list(_members(validity))[1]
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
