"""Routes about the GPUs."""

from aiohttp import web

from gpunode.api.access import Access
from gpunode.api.route import Call, Items, Routes, answer
from gpunode.errors import NotFound
from gpunode.gpus.models import Gpu

routes = Routes()


@routes.add("GET", "/v1/gpus", Access.LOCAL, {200: Items[Gpu]})
async def list_gpus(call: Call) -> web.Response:
    """Every GPU, in index order."""
    return answer(Items(call.node.inventory.gpus))


@routes.add("GET", "/v1/gpus/{uuid}", Access.LOCAL, {200: Gpu})
async def get_gpu(call: Call) -> web.Response:
    """One GPU."""
    for gpu in call.node.inventory.gpus:
        if gpu.uuid == call.path["uuid"]:
            return answer(gpu)
    raise NotFound(f"there is no GPU {call.path['uuid']:.80}")
