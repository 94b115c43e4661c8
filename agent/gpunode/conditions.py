"""The shape in which every subject reports what is wrong with it."""

from msgspec import Struct


class Condition(Struct, frozen=True):
    """Something that an operator should know. It clears by itself when its cause is gone."""

    code: str
    detail: str
