"""What a GPU can still be granted."""

from gpunode.gpus.models import Gpu, Room


def free_room(gpu: Gpu, *, is_withheld: bool) -> Room:
    """A card in MIG mode is not offered whole."""
    if is_withheld or gpu.mig_enabled or gpu.health.state not in ("healthy", "degraded"):
        return Room()
    return Room(1, None if gpu.memory is None else gpu.memory - (gpu.memory_reserved or 0))
