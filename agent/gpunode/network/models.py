"""Network interfaces as the API shows them."""

from msgspec import Struct


class Nic(Struct, frozen=True, kw_only=True):
    """`state` is the kernel's operational state in lower case, such as up or down."""

    name: str
    mac: str | None = None
    state: str = "unknown"
    mtu: int | None = None
    addresses: list[str] = []
