"""A SharePod's label selector. All pure."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct


class Requirement(Struct, frozen=True):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] = []

    def __str__(self) -> str:
        if self.operator in ("In", "NotIn"):
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        return self.key if self.operator == "Exists" else f"!{self.key}"

    def is_met_by(self, labels: Mapping[str, str]) -> bool:
        if self.operator in ("In", "NotIn"):
            return (labels.get(self.key) in self.values) == (self.operator == "In")
        return (self.key in labels) == (self.operator == "Exists")


class Selector(Struct, frozen=True, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def __str__(self) -> str:
        pairs = [f"{key}={value}" for key, value in sorted(self.match_labels.items())]
        return ",".join([*pairs, *map(str, self.match_expressions)])

    def needed_keys(self) -> set[str]:
        """A pod that lacks any of these does not match."""
        positive = (r.key for r in self.match_expressions if r.operator in ("In", "Exists"))
        return {*self.match_labels, *positive}
