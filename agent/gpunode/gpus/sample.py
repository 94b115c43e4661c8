"""What the probe process tells the daemon. The probe imports this, so it stays light."""

from msgspec import Struct

from gpunode.gpus.models import Telemetry


class Card(Struct, frozen=True, kw_only=True):
    """One card as NVML reports it. A query that failed leaves None."""

    uuid: str
    index: int
    minor: int | None = None
    name: str | None = None
    serial: str | None = None
    brand: str | None = None
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    memory: int | None = None
    memory_reserved: int | None = None
    mig_enabled: bool | None = None
    telemetry: Telemetry | None = None


class Sample(Struct, frozen=True, tag=True):
    driver_version: str
    cuda_version: str | None
    cards: list[Card]
    unreadable: dict[int, str]  # NVML's error, by the index of a card that gave no UUID


class Refusal(Struct, frozen=True, tag=True):
    """NVML as a whole would not answer."""

    code: int | None
    detail: str
