"""Routes about pools and volumes."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta

from gpunode.api.access import Access
from gpunode.api.route import Call, Items, Routes, WriteQuery, answer, no_content
from gpunode.volumes.models import Pool, ResizeRequest, Volume, VolumeRequest

routes = Routes()

_CHANGED = {200: Volume, 202: Volume}
_CLAIM = "/v1/volumes/{id}/claims/{name}"


class DeleteQuery(WriteQuery):
    forget: Annotated[bool, Meta(description="Drop a failed volume's record; leave its disk.")] = (
        False
    )


@routes.add("GET", "/v1/pools", Access.READER, {200: Items[Pool]})
async def list_pools(call: Call) -> web.Response:
    """Every pool, with its room and what it can do."""
    return answer(Items(call.node.volumes.pools.all()))


@routes.add("GET", "/v1/volumes", Access.READER, {200: Items[Volume]})
async def list_volumes(call: Call) -> web.Response:
    """Every volume, by id."""
    return answer(Items(call.node.volumes.all()))


@routes.add("GET", "/v1/volumes/{id}", Access.READER, {200: Volume})
async def get_volume(call: Call) -> web.Response:
    """One volume, with its use freshly measured."""
    return answer(await call.node.volumes.get(call.path["id"]))


@routes.add(
    "PUT", "/v1/volumes/{id}", Access.LIMITED, {201: Volume, **_CHANGED}, body=VolumeRequest
)
async def put_volume(call: Call) -> web.Response:
    """Create a volume or, with If-Match, change it."""
    volume, created = await call.node.volumes.put(call.path["id"], call.body, call.write)
    return await _changed(call, volume, 201 if created else 200)


@routes.add("POST", "/v1/volumes/{id}/grow", Access.LIMITED, _CHANGED, body=ResizeRequest)
async def grow_volume(call: Call) -> web.Response:
    """Grow a volume while it is in use."""
    volume = await call.node.volumes.resize(call.path["id"], "grow", call.body, call.write)
    return await _changed(call, volume)


@routes.add("POST", "/v1/volumes/{id}/shrink", Access.LIMITED, _CHANGED, body=ResizeRequest)
async def shrink_volume(call: Call) -> web.Response:
    """Shrink a volume while it is in use."""
    volume = await call.node.volumes.resize(call.path["id"], "shrink", call.body, call.write)
    return await _changed(call, volume)


@routes.add(
    "DELETE", "/v1/volumes/{id}", Access.LIMITED, {202: Volume, 204: None}, query=DeleteQuery
)
async def delete_volume(call: Call) -> web.Response:
    """Delete a volume and its data."""
    remaining = await call.node.volumes.delete(
        call.path["id"], call.write, forget=call.query.forget
    )
    return answer(remaining, 202) if remaining else no_content()


@routes.add("PUT", _CLAIM, Access.LIMITED, {200: Volume, 201: Volume})
async def claim_volume(call: Call) -> web.Response:
    """Mark a volume as in use. Only a shared one takes several claims."""
    volume, is_new = await call.node.volumes.claim(call.path["id"], call.path["name"], call.write)
    return answer(volume, 201 if is_new else 200)


@routes.add("DELETE", _CLAIM, Access.LIMITED, {204: None})
async def unclaim_volume(call: Call) -> web.Response:
    """Give up a claim."""
    await call.node.volumes.unclaim(call.path["id"], call.path["name"], call.write)
    return no_content()


async def _changed(call: Call, volume: Volume, status: int = 200) -> web.Response:
    await call.node.cdi.publish()
    is_finished = volume.status.phase == "ready" or call.write.dry_run
    return answer(volume, status if is_finished else 202)
