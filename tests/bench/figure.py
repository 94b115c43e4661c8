"""One measured figure, and its row in the Markdown table."""

from dataclasses import KW_ONLY, dataclass
from statistics import median

HEADER = "| Figure | Measured | Peer, same run | Target | Result |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Figure:
    """A target is `at_most` or `at_least`. The peer's value has the same unit as ours."""

    name: str
    value: float
    unit: str
    _: KW_ONLY
    peer: tuple[str, float] | None = None
    at_most: float | None = None
    at_least: float | None = None

    def row(self):
        cells = [self.name, self._show(self.value), self._peer(), *self._verdict()]
        return f"| {' | '.join(cells)} |"

    def _peer(self):
        if self.peer is None:
            return ""
        name, value = self.peer
        return f"{name}: {self._show(value)}"

    def _verdict(self):
        if self.at_most is not None:
            target, met = f"at most {self._show(self.at_most)}", self.value <= self.at_most
        elif self.at_least is not None:
            target, met = f"at least {self._show(self.at_least)}", self.value >= self.at_least
        else:
            return "", ""
        return target, "met" if met else "**missed**"

    def _show(self, value):
        number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return f"{number} {self.unit}"


def compare(name, rounds, unit, peer, **target):
    """`rounds` are pairs of ours and the peer's. The target is for their ratio."""
    ours, theirs = map(median, zip(*rounds, strict=True))
    yield Figure(f"{name} (median of {len(rounds)})", ours, unit, peer=(peer, theirs))
    yield Figure("The ratio of the two", median(a / b for a, b in rounds), "times", **target)
