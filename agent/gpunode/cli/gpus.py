"""`gpunode gpus`."""

from collections.abc import Sequence

from gpunode.cli import output
from gpunode.cli.connection import with_client
from gpunode.client import Client
from gpunode.models import Gpu, Telemetry


@with_client
async def gpus(client: Client, as_json: output.AsJson = False) -> None:
    """List the GPUs."""
    found = await client.gpus()
    if as_json:
        output.print_json(found)
        return
    print_gpus(found)
    if (await client.node()).simulated:
        output.console.print("These GPUs are simulated.")


def print_gpus(found: Sequence[Gpu]) -> None:
    columns = ["gpu", "name", "health", "memory", "busy", "temp", "power", "uuid"]
    output.print_table(columns, map(_row, found), "No GPUs.")


def _row(gpu: Gpu) -> list[object]:
    now = gpu.telemetry or Telemetry()
    return [
        gpu.index,
        gpu.name,
        output.state(gpu.health.state),
        f"{output.size(now.memory_used)} / {output.size(gpu.memory)}",
        None if now.utilization is None else f"{now.utilization:.0%}",
        None if now.temperature is None else f"{now.temperature} C",
        None if now.power is None else f"{now.power:.0f} W",
        gpu.uuid,
    ]
