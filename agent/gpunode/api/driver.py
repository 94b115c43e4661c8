"""Routes about the driver volume."""

from aiohttp import web

from gpunode.api.access import Access
from gpunode.api.route import Call, Routes, answer
from gpunode.driver.models import Driver

routes = Routes()


@routes.add("GET", "/v1/driver", Access.LOCAL, {200: Driver})
async def get_driver(call: Call) -> web.Response:
    """The driver's version and its volume for containers."""
    return answer(call.node.driver.describe())
