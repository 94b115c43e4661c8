"""GPUs as the API shows them. Whatever is unknown is None."""

from msgspec import Struct, field


class Telemetry(Struct, frozen=True, kw_only=True):
    """The last readings, in base units: bytes, ratios from 0 to 1, degrees Celsius and watts."""

    memory_used: int | None = None
    memory_free: int | None = None
    utilization: float | None = None
    memory_utilization: float | None = None
    temperature: int | None = None
    power: float | None = None
    power_limit: float | None = None
    fan_speed: float | None = None


class Reason(Struct, frozen=True, kw_only=True):
    code: str
    evidence: str


class Health(Struct, frozen=True, kw_only=True):
    """`state` is healthy, degraded, failed or unknown."""

    state: str = "unknown"
    reasons: list[Reason] = []


class Gpu(Struct, frozen=True, kw_only=True):
    uuid: str
    type: str = "GPU"
    index: int | None = None
    minor: int | None = None
    name: str | None = None
    serial: str | None = None
    brand: str | None = None
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    memory: int | None = None
    memory_reserved: int | None = None
    numa_node: int | None = None
    mig_enabled: bool | None = None
    health: Health = field(default_factory=Health)
    telemetry: Telemetry | None = None
