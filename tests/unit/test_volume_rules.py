import pytest
from msgspec.structs import replace

from gpunode.errors import Conflict, Invalid, NoCapacity, Unsupported
from gpunode.units import GIB, MIB
from gpunode.volumes import rules
from gpunode.volumes.models import Pool, ResizeRequest, VolumeSpec
from gpunode.volumes.pools import default_capacity
from gpunode.volumes.record import VolumeRecord

POOL = Pool(
    name="p",
    kind="image",
    path="/p",
    capacity=256,
    free=128,
    enforced=True,
    can_grow=True,
    can_shrink=True,
    minimum_size=16,
)
SPEC = VolumeSpec(size=128, pool="p", shared=False, uid=0, gid=0)
RECORD = VolumeRecord(
    id="v", nonce="n", kind="image", pool_path="/p", spec=SPEC, first_spec=SPEC, size=128
)


def resize(direction, record=RECORD, pool=POOL, used=32, step=1, **amount):
    request = ResizeRequest(**amount)
    target = rules.target_size(record.spec.size, direction, request, step, has_if_match=True)
    rules.check_resize(record, target, pool, used)
    return target


@pytest.mark.parametrize(
    ("direction", "terms", "size"),
    [
        ("grow", {"by": 128}, 256),
        ("grow", {"to": 129, "step": 64}, 192),
        ("shrink", {"by": 64}, 64),
        ("shrink", {"to": 33}, 33),
        ("shrink", {"by": 100, "step": 64}, 64),
    ],
)
def test_a_valid_resize(direction, terms, size):
    assert resize(direction, **terms) == size


SHARED = replace(RECORD, spec=replace(SPEC, shared=True))


@pytest.mark.parametrize(
    ("direction", "terms", "refusal"),
    [
        ("grow", {}, Invalid),
        ("grow", {"to": 200, "by": 1}, Invalid),
        ("grow", {"to": 64}, Invalid),
        ("grow", {"by": 129}, NoCapacity),
        ("grow", {"by": 1, "record": SHARED}, Unsupported),
        ("grow", {"by": 1, "pool": replace(POOL, can_grow=False)}, Unsupported),
        ("shrink", {"to": 200}, Invalid),
        ("shrink", {"by": 128}, Invalid),
        ("shrink", {"by": 1, "step": 64}, Invalid),
        ("shrink", {"to": 15, "used": 0}, Invalid),
        ("shrink", {"to": 32}, NoCapacity),
        ("shrink", {"by": 1, "record": SHARED}, Unsupported),
        ("shrink", {"by": 1, "pool": replace(POOL, can_shrink=False)}, Unsupported),
    ],
)
def test_a_refused_resize(direction, terms, refusal):
    with pytest.raises(refusal):
        resize(direction, **terms)


def test_growth_is_reserved_at_once_and_a_shrink_only_when_done():
    assert replace(RECORD, spec=replace(SPEC, size=200)).reserved == 200
    assert replace(RECORD, spec=replace(SPEC, size=64)).reserved == 128


def test_the_creating_spec_is_still_the_same_after_growth():
    grown = replace(RECORD, spec=replace(SPEC, size=200))
    rules.require_same(grown, SPEC)
    with pytest.raises(Conflict, match=r"size 200 \(not 150\)"):
        rules.require_same(grown, replace(SPEC, size=150))


def test_without_privileges_a_volume_cannot_be_given_away():
    with pytest.raises(Unsupported, match="without privileges"):
        rules.check_create(SPEC, POOL, rules.Agent(uid=1000, gid=1000))


def test_default_capacity_counts_the_volumes_keeps_headroom_and_ignores_drift():
    capacity = default_capacity(free=50 * GIB, total=100 * GIB, footprint=20 * GIB, last=None)
    assert capacity == 65 * GIB
    assert default_capacity(50 * GIB - MIB, 100 * GIB, 20 * GIB, last=capacity) == capacity
    assert default_capacity(40 * GIB, 100 * GIB, 20 * GIB, last=capacity) == 55 * GIB
    assert default_capacity(GIB, 100 * GIB, 0, last=None) == 0
