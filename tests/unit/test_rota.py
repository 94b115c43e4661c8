"""The scheduling rule, on a virtual clock."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunode.shares.rota import Rota, entitlements


def simulate(terms, turn_seconds, *, reports=None, seconds=60):
    """Every share always has work. Returns each one's fraction of the time."""
    rota, now, used = Rota(terms.__getitem__), 0.0, Counter()
    for share in terms:
        rota.want(share, share)
    while now < seconds:
        holder = rota.advance(now)[0][0]
        end = now + turn_seconds[holder]
        while (now := min(now + 0.04, end)) < end:
            rota.draining(holder, now)
            assert rota.advance(now) == []
        used[holder] += turn_seconds[holder]
        rota.want(holder, holder)
        rota.done(holder, (reports or turn_seconds)[holder], now)
    return {share: used[share] / now for share in terms}


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"a": (300, 1000), "b": (700, 1000)}, [300, 700]),
        ({"a": (100, 1000), "b": (500, 1000)}, [300, 700]),
        ({"a": (100, 200), "b": (100, 1000), "c": (0, 1000)}, [200, 450, 350]),
        ({"a": (100, 400)}, [400]),
        ({"a": (0, 1000), "b": (1000, 1000)}, [0, 1000]),
    ],
)
def test_requests_go_first_and_the_rest_is_divided_up_to_each_limit(terms, expected):
    assert [entitlements(terms)[share] for share in terms] == expected


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 250), st.floats(0.02, 0.3)), min_size=2, max_size=4))
def test_each_share_gets_its_entitlement_however_long_its_turns_are(shares):
    terms = {str(n): (request, 1000) for n, (request, _) in enumerate(shares)}
    got = simulate(terms, {str(n): turn for n, (_, turn) in enumerate(shares)}, seconds=40)
    assert got == pytest.approx(
        {s: part / 1000 for s, part in entitlements(terms).items()}, abs=0.02
    )


@pytest.mark.parametrize("lie", [0, -1e9])
def test_a_liar_pays_at_least_half(lie):
    terms, turns = {"liar": (300, 1000), "honest": (700, 1000)}, {"liar": 0.03, "honest": 0.03}
    assert simulate(terms, turns, reports=turns | {"liar": lie})["honest"] > 0.52


def contended():
    rota = Rota(lambda _: (500, 1000))
    rota.want("first", "a")
    assert (rota.advance(0), rota.deadline) == ([("first", "grant")], None)
    rota.want("second", "b")
    assert rota.advance(100) == [("first", "contended")]
    return rota


def test_a_silent_holder_loses_its_turn_and_its_late_word_changes_nothing():
    rota = contended()
    assert (rota.advance(100.1), rota.advance(100.2)) == ([], [("second", "grant")])
    rota.done("first", 0, 101)
    rota.want("first", "a")
    assert rota.advance(101) == [("second", "contended")]


def test_a_holder_cannot_drain_for_ever():
    rota, now = contended(), 100
    while not rota.advance(now := now + 0.05):
        rota.draining("first", now)
        assert now < 101.1
    assert now > 100.9


def test_work_that_runs_on_after_its_turn_was_taken_is_paid_for():
    rota, now = contended(), 100
    while now < 104:
        rota.advance(now := now + 0.05)
        rota.draining("first", now)
    rota.want("first", "a")
    rota.done("first", 4, now)
    rota.advance(now)
    while True:
        rota.want("second", "b")
        rota.done("second", 0.03, now := now + 0.03)
        if rota.advance(now)[0][0] == "first":
            break
    assert now == pytest.approx(108, abs=0.2)


def test_time_alone_is_free_and_idleness_saves_nothing_up():
    rota = contended()
    order = []
    for step in range(1, 7):
        holder = "first" if not order else order[-1]
        rota.want(holder, {"first": "a", "second": "b"}[holder])
        rota.done(holder, 0.03, 100 + 0.03 * step)
        order.append(rota.advance(100 + 0.03 * step)[0][0])
    assert Counter(order) == {"first": 3, "second": 3}
