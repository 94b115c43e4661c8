"""The metrics of the GPUs."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from gpunode.gpus.models import Gpu
from gpunode.metrics.families import family

# By field of Telemetry: the metric's name after `gpunode_gpu_`, and its help.
_TELEMETRY = {
    "memory_used": ("memory_used_bytes", "Memory in use, without the driver's reserve."),
    "memory_free": ("memory_free_bytes", "Memory that can still be allocated."),
    "utilization": ("utilization_ratio", "Share of time in which a kernel ran."),
    "memory_utilization": ("memory_utilization_ratio", "Share of time in which memory was busy."),
    "temperature": ("temperature_celsius", "Temperature of the die."),
    "power": ("power_watts", "Power draw."),
    "power_limit": ("power_limit_watts", "The enforced power limit."),
    "fan_speed": ("fan_speed_ratio", "Intended fan speed, as a share of its maximum."),
}
_IDENTITY = ("uuid", "index", "minor", "name", "pci_bus_id", "numa_node")


def collect(gpus: Sequence[Gpu]) -> Iterator[Metric]:
    yield family(
        "gpunode_gpu_info",
        "Each GPU's identity.",
        (({label: getattr(gpu, label) for label in _IDENTITY}, 1) for gpu in gpus),
    )
    yield family(
        "gpunode_gpu_memory_total_bytes",
        "All of the card's memory.",
        (({"uuid": gpu.uuid}, gpu.memory) for gpu in gpus),
    )
    for field, (name, description) in _TELEMETRY.items():
        samples = (({"uuid": gpu.uuid}, getattr(gpu.telemetry, field, None)) for gpu in gpus)
        yield family(f"gpunode_gpu_{name}", description, samples)
