"""Reads the cards through pynvml. Only the probe process imports this; any call may hang."""

from collections.abc import Callable
from typing import Any

import pynvml

from gpunode.gpus.models import Telemetry
from gpunode.gpus.sample import Card, Sample

Handle = Any

_BRANDS = {
    value: name.removeprefix("NVML_BRAND_").replace("_", "").lower()
    for name, value in vars(pynvml).items()
    if name.startswith("NVML_BRAND_")
}


def ask(query: Callable[..., Any], *arguments: object) -> Any:
    """One failing query costs one value."""
    try:
        return query(*arguments)
    # Besides NVMLError, pynvml raises its own mismatch error, and a decoding error for garbage.
    except Exception:
        return None


def read_sample() -> Sample:
    cards, unreadable = [], {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
        except (pynvml.NVMLError, UnicodeDecodeError) as error:
            unreadable[index] = str(error)
        else:
            cards.append(_read_card(handle, uuid, index))
    cuda = ask(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    return Sample(
        driver_version=pynvml.nvmlSystemGetDriverVersion(),
        cuda_version=None if cuda is None else f"{cuda // 1000}.{cuda % 1000 // 10}",
        cards=cards,
        unreadable=unreadable,
    )


def _read_card(handle: Handle, uuid: str, index: int) -> Card:
    memory = _read_memory(handle)
    capability = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    mig_mode = ask(pynvml.nvmlDeviceGetMigMode, handle)
    return Card(
        uuid=uuid,
        index=index,
        minor=ask(pynvml.nvmlDeviceGetMinorNumber, handle),
        name=ask(pynvml.nvmlDeviceGetName, handle),
        serial=ask(pynvml.nvmlDeviceGetSerial, handle),
        brand=_BRANDS.get(ask(pynvml.nvmlDeviceGetBrand, handle)),
        pci_bus_id=_sysfs_address(ask(pynvml.nvmlDeviceGetPciInfo, handle)),
        compute_capability=capability and "{}.{}".format(*capability),
        memory=getattr(memory, "total", None),
        memory_reserved=getattr(memory, "reserved", None),
        mig_enabled=mig_mode and bool(mig_mode[0]),
        telemetry=_read_telemetry(handle, memory),
    )


def _read_telemetry(handle: Handle, memory: Any) -> Telemetry:
    rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    temperature = ask(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU)
    if temperature is None:  # older drivers have only the deprecated call
        temperature = ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    return Telemetry(
        memory_used=getattr(memory, "used", None),
        memory_free=getattr(memory, "free", None),
        utilization=_per(100, getattr(rates, "gpu", None)),
        memory_utilization=_per(100, getattr(rates, "memory", None)),
        temperature=temperature,
        power=_per(1000, ask(pynvml.nvmlDeviceGetPowerUsage, handle)),
        power_limit=_per(1000, ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        fan_speed=_per(100, ask(pynvml.nvmlDeviceGetFanSpeed, handle)),
    )


def _read_memory(handle: Handle) -> Any:
    """v1 counts the driver's reserve as used, so it serves only where v2 does not exist."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_ArgumentVersionMismatch):
        return ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    except pynvml.NVMLError:
        return None


def _sysfs_address(pci: Any) -> str | None:
    return None if pci is None else f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _per(divisor: int, value: int | None) -> float | None:
    return None if value is None else value / divisor
