"""The polled checks: pure functions of a card's readings. A reading that is None is no fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from gpunode.config import HealthConfig
from gpunode.gpus.models import Telemetry
from gpunode.gpus.sample import Card

_RETIRED_PAGES_LIMIT = 63
_NVLINK_CRC_ERRORS_PER_SECOND = 100
_PCIE_REPLAYS_PER_LANE_MINUTE = {3: 0.48, 4: 0.96, 5: 1.92}
_HARDWARE_THROTTLES = {"hardware_slowdown", "hardware_thermal", "power_brake"}
_RECOVERY = {
    "reset": ("failed", "reset"),
    "drain_and_reset": ("failed", "reset"),
    "bus_reset": ("failed", "reset"),
    "reboot": ("failed", "reboot"),
    "drain_p2p": ("degraded", "restart_job"),
    "recover_imex": ("degraded", "inspect"),
}


@dataclass(frozen=True)
class Finding:
    """A reason, before it is dated. Only an event brings times of its own."""

    code: str
    state: str
    advice: str
    evidence: str
    first_seen: datetime | None = None
    last_seen: datetime | None = None


def check(
    card: Card, earlier: Sequence[Telemetry], expected_nvlinks: int, config: HealthConfig
) -> list[Finding]:
    """`earlier` are the card's readings of the last `health.window` seconds, oldest first."""
    if (now := card.telemetry) is None:
        return []
    oldest, previous = (earlier[0], earlier[-1]) if earlier else (Telemetry(), Telemetry())
    return [
        *_recovery(now),
        *_memory(now),
        *_heat(now, previous, config.max_temperature),
        *_nvlink(card, now, oldest, expected_nvlinks, config.window),
        *_pcie(card, now, oldest, config.window),
    ]


def _recovery(now: Telemetry) -> Iterator[Finding]:
    if now.recovery_action not in (None, "none"):
        state, advice = _RECOVERY.get(now.recovery_action, ("failed", "inspect"))
        yield Finding(
            "recovery_action", state, advice, f"the driver asks for: {now.recovery_action}"
        )


def _memory(now: Telemetry) -> Iterator[Finding]:
    if now.ecc_uncorrected:
        evidence = f"uncorrected ECC errors since the last reset: {now.ecc_uncorrected}"
        yield Finding("ecc_uncorrected", "failed", "reset", evidence)
    if now.row_remap_failed:
        yield Finding("row_remap_failed", "failed", "replace", "a memory row could not be remapped")
    if now.row_remap_pending:
        yield Finding("row_remap_pending", "degraded", "reset", "a memory row awaits remapping")
    if (now.retired_pages or 0) >= _RETIRED_PAGES_LIMIT:
        evidence = f"{now.retired_pages} memory pages are retired"
        yield Finding("retired_pages", "failed", "replace", evidence)
    if now.retired_pages_pending:
        yield Finding("retired_pages_pending", "degraded", "reset", "a page awaits retirement")


def _heat(now: Telemetry, previous: Telemetry, max_temperature: int | None) -> Iterator[Finding]:
    # In two samples, because a change of power state also sets the flag for a moment.
    causes = _HARDWARE_THROTTLES.intersection(now.throttled_by or ())
    if causes and _HARDWARE_THROTTLES.intersection(previous.throttled_by or ()):
        evidence = f"the clocks are cut by: {', '.join(sorted(causes))}"
        yield Finding("hardware_slowdown", "degraded", "inspect", evidence)
    for code, celsius, limit in (
        ("temperature", now.temperature, max_temperature or now.temperature_limit),
        ("memory_temperature", now.memory_temperature, now.memory_temperature_limit),
    ):
        if celsius and limit and celsius >= limit:
            yield Finding(code, "degraded", "inspect", f"{celsius} C, with a limit of {limit} C")


def _nvlink(
    card: Card, now: Telemetry, oldest: Telemetry, expected: int, window: float
) -> Iterator[Finding]:
    if not card.mig_enabled and now.nvlinks_active is not None and now.nvlinks_active < expected:
        evidence = f"{now.nvlinks_active} of {expected} NVLinks are up"
        yield Finding("nvlink_down", "degraded", "reset", evidence)
    crc = _rise(oldest.nvlink_crc_errors, now.nvlink_crc_errors)
    replays = _rise(oldest.nvlink_replays, now.nvlink_replays)
    recoveries = _rise(oldest.nvlink_recoveries, now.nvlink_recoveries)
    if replays or recoveries or crc > _NVLINK_CRC_ERRORS_PER_SECOND * window:
        evidence = (
            f"{replays} replays, {recoveries} recoveries and {crc} CRC errors in {window:g} s"
        )
        yield Finding("nvlink_errors", "degraded", "inspect", evidence)
    if now.fabric_state not in (None, "ready"):
        evidence = (
            f"fabric registration: {now.fabric_state}; CUDA needs nvidia-fabricmanager for it"
        )
        yield Finding("fabric", "failed", "inspect", evidence)


def _pcie(card: Card, now: Telemetry, oldest: Telemetry, window: float) -> Iterator[Finding]:
    # An idle desktop card narrows its link to save power.
    may_be_saving = card.brand not in ("tesla", "nvidia") and not now.utilization
    if now.pcie_width and now.pcie_width < (now.pcie_max_width or 0) and not may_be_saving:
        evidence = f"the link is x{now.pcie_width} of x{now.pcie_max_width}"
        yield Finding("pcie_width", "degraded", "inspect", evidence)
    replays = _rise(oldest.pcie_replays, now.pcie_replays)
    per_lane = _PCIE_REPLAYS_PER_LANE_MINUTE[min(max(now.pcie_generation or 3, 3), 5)]
    if replays > per_lane * (now.pcie_width or 16) * max(window / 60, 1):
        yield Finding("pcie_replays", "degraded", "inspect", f"{replays} replays in {window:g} s")


def _rise(before: int | None, now: int | None) -> int:
    return 0 if before is None or now is None else max(now - before, 0)
