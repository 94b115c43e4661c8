"""How a node's plugin tells the controller what its claims use: one ConfigMap for each node."""

from msgspec import Struct

LABEL = "gpunode.io/usage"
KEY = "usage.json"
# The plugin writes at least three times as often, while it has claims.
VALID_SECONDS = 120


class ClaimUsage(Struct, frozen=True, omit_defaults=True):
    gpu: float | None = None
    memory: int | None = None


class Report(Struct, frozen=True):
    time: int  # Unix seconds. It only makes each write a change: clocks are not compared.
    claims: dict[str, ClaimUsage]  # by the claim's uid
