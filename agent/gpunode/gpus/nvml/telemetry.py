"""Reads a card's changing values, and converts them to base units."""

import ctypes
from typing import Any

import pynvml

from gpunode.gpus.models import Profiling, Telemetry
from gpunode.gpus.nvml.nvlink import Links
from gpunode.gpus.nvml.queries import Handle, ask, ask_fields

_FIELDS = {
    "memory_temperature": pynvml.NVML_FI_DEV_MEMORY_TEMP,
    "recovery_action": pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    "ecc_corrected": pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
    "ecc_uncorrected": pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
    "retired_single": pynvml.NVML_FI_DEV_RETIRED_SBE,
    "retired_double": pynvml.NVML_FI_DEV_RETIRED_DBE,
    "retired_pending": pynvml.NVML_FI_DEV_RETIRED_PENDING,
}
_RECOVERY_ACTIONS = {
    0: "none",
    1: "reset",
    2: "reboot",
    3: "drain_p2p",
    4: "drain_and_reset",
    5: "recover_imex",
    6: "bus_reset",
    7: "reboot",
}
_THROTTLES = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
_FABRIC_STATES = {1: "not_started", 2: "in_progress", 3: "ready"}


def read_telemetry(
    handle: Handle, memory: Any, links: Links, profiling: Profiling | None
) -> Telemetry:
    fields = dict(zip(_FIELDS, ask_fields(handle, list(_FIELDS.values())), strict=True))
    rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    encoder, _ = ask(pynvml.nvmlDeviceGetEncoderUtilization, handle) or (None, None)
    decoder, _ = ask(pynvml.nvmlDeviceGetDecoderUtilization, handle) or (None, None)
    remapped = ask(pynvml.nvmlDeviceGetRemappedRows, handle) or (None,) * 4
    retired = (fields["retired_single"], fields["retired_double"])
    action = fields["recovery_action"]
    return Telemetry(
        memory_used=getattr(memory, "used", None),
        memory_free=getattr(memory, "free", None),
        utilization=_per(100, getattr(rates, "gpu", None)),
        memory_utilization=_per(100, getattr(rates, "memory", None)),
        encoder_utilization=_per(100, encoder),
        decoder_utilization=_per(100, decoder),
        temperature=_read_temperature(handle),
        temperature_limit=_read_threshold(handle, pynvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX)
        or _read_threshold(handle, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
        memory_temperature=fields["memory_temperature"] or None,  # 0 on cards without the sensor
        memory_temperature_limit=_read_threshold(handle, pynvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX),
        power=_per(1000, ask(pynvml.nvmlDeviceGetPowerUsage, handle)),
        power_limit=_per(1000, ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        energy=_per(1000, ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)),
        fan_speed=_per(100, ask(pynvml.nvmlDeviceGetFanSpeed, handle)),
        sm_clock=_read_clock(handle, pynvml.NVML_CLOCK_SM),
        memory_clock=_read_clock(handle, pynvml.NVML_CLOCK_MEM),
        throttled_by=_read_throttles(handle),
        persistence_mode=_flag(ask(pynvml.nvmlDeviceGetPersistenceMode, handle)),
        recovery_action=None if action is None else _RECOVERY_ACTIONS.get(action, str(action)),
        ecc_corrected=fields["ecc_corrected"],
        ecc_uncorrected=fields["ecc_uncorrected"],
        remapped_rows_correctable=remapped[0],
        remapped_rows_uncorrectable=remapped[1],
        row_remap_pending=_flag(remapped[2]),
        row_remap_failed=_flag(remapped[3]),
        retired_pages=None if None in retired else sum(retired),
        retired_pages_pending=_flag(fields["retired_pending"]),
        pcie_generation=ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
        pcie_width=ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        pcie_max_width=ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        pcie_replays=ask(pynvml.nvmlDeviceGetPcieReplayCounter, handle),
        nvlinks=links.count,
        nvlinks_active=links.active,
        nvlink_crc_errors=links.crc_errors,
        nvlink_replays=links.replays,
        nvlink_recoveries=links.recoveries,
        fabric_state=_read_fabric_state(handle),
        profiling=profiling,
    )


def _read_temperature(handle: Handle) -> int | None:
    # Here and below, older drivers have only the call that newer ones deprecate.
    celsius: int | None = ask(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU)
    if celsius is None:
        celsius = ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    return celsius


def _read_throttles(handle: Handle) -> list[str] | None:
    bits = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if bits is None:
        bits = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return None if bits is None else [name for bit, name in _THROTTLES.items() if bits & bit]


def _read_fabric_state(handle: Handle) -> str | None:
    for query, fabric in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfoV_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if ask(query, handle, ctypes.byref(fabric)) is not None:
            state = _FABRIC_STATES.get(fabric.state)
            if state != "ready" or fabric.status == pynvml.NVML_SUCCESS:
                return state
            return None if fabric.status == pynvml.NVML_ERROR_NOT_SUPPORTED else "failed"
    return None


def _read_threshold(handle: Handle, kind: int) -> int | None:
    return ask(pynvml.nvmlDeviceGetTemperatureThreshold, handle, kind) or None


def _read_clock(handle: Handle, kind: int) -> int | None:
    megahertz = ask(pynvml.nvmlDeviceGetClockInfo, handle, kind)
    return None if megahertz is None else megahertz * 10**6


def _per(divisor: int, value: int | None) -> float | None:
    return None if value is None else value / divisor


def _flag(value: int | None) -> bool | None:
    return None if value is None else bool(value)
