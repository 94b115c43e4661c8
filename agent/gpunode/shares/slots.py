"""The inventory as placement sees it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from gpunode.errors import Invalid
from gpunode.gpus.models import WELL_STATES, Gpu
from gpunode.shares.placement import Slot
from gpunode.shares.record import ShareRecord


def list_slots(
    gpus: Sequence[Gpu], records: Iterable[ShareRecord], why_withheld: Callable[[str], str | None]
) -> list[Slot]:
    shares = defaultdict(list)
    for record in records:
        for uuid in record.gpus:
            shares[uuid].append(record)
    slots = []
    for gpu in gpus:
        is_well = gpu.health.state in WELL_STATES
        withheld = why_withheld(gpu.uuid) if is_well else f"is {gpu.health.state}"
        slots.append(
            Slot(
                uuid=gpu.uuid,
                name=gpu.uuid if gpu.index is None else str(gpu.index),
                usable_memory=gpu.memory and gpu.memory - (gpu.memory_reserved or 0),
                withheld=withheld or ("is in MIG mode" if gpu.mig_enabled else None),
                numa_node=gpu.numa_node,
                nvlink_peers=gpu.nvlink_peers,
                shares=shares.pop(gpu.uuid, []),
            )
        )
        if slots[-1].shares:
            withheld = withheld or "is on a card that has shares from before it was split"
        for device in gpu.mig_devices:
            # Devices of one GPU instance have its memory between them.
            siblings = sum(other.gpu_instance == device.gpu_instance for other in gpu.mig_devices)
            slots.append(
                Slot(
                    uuid=device.uuid,
                    name=f"{gpu.index}:{device.index}",
                    usable_memory=device.memory and device.memory // siblings,
                    withheld=withheld,
                    only_if_pinned=True,
                    shares=shares.pop(device.uuid, []),
                )
            )
    # A share keeps its gpu_id when its card has gone.
    return slots + [
        Slot(
            uuid=uuid,
            name=uuid,
            usable_memory=None,
            withheld="has gone",
            only_if_pinned=True,
            shares=left,
        )
        for uuid, left in shares.items()
    ]


def present(gpus: Sequence[Gpu]) -> set[str]:
    """The UUIDs of the cards and MIG devices that are neither lost nor split."""
    there = [gpu for gpu in gpus if all(reason.code != "lost" for reason in gpu.health.reasons)]
    whole = {gpu.uuid for gpu in there if not gpu.mig_enabled}
    return whole | {device.uuid for gpu in there for device in gpu.mig_devices}


def resolve(name: str | int | None, slots: Sequence[Slot]) -> str | None:
    """The UUID of the card or MIG device with that index, GPU:MIG or UUID."""
    if name is None:
        return None
    for slot in slots:
        if str(name) in (slot.name, slot.uuid):
            return slot.uuid
    choices = ", ".join(slot.name for slot in slots) or "none"
    raise Invalid(f"gpu: there is no GPU {name!r:.80}; the node has {choices}", field="gpu")
