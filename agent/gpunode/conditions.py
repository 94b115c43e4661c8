"""The shape in which every subject reports what is wrong with it."""

from msgspec import Struct
from msgspec.structs import force_setattr

from gpunode.errors import printable


class Condition(Struct, frozen=True):
    """Something that an operator should know. It clears by itself when its cause is gone."""

    code: str
    detail: str

    def __post_init__(self) -> None:
        force_setattr(self, "detail", printable(self.detail))
