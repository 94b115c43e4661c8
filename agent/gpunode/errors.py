"""Every failure that a user should read as one line, each with its stable API code."""

import errno
from typing import ClassVar


class Error(Exception):
    """`detail` names the cause; `facts` are the numbers involved, for programs."""

    code: ClassVar[str] = "internal"

    def __init__(self, detail: str, **facts: object) -> None:
        super().__init__(detail)
        self.detail = printable(detail)
        self.facts = facts


class Invalid(Error):
    code = "invalid"


class Unauthenticated(Error):
    code = "unauthenticated"


class Forbidden(Error):
    code = "forbidden"


class NotFound(Error):
    code = "not_found"


class MethodNotAllowed(Error):
    code = "method_not_allowed"


class Conflict(Error):
    code = "conflict"


class NoCapacity(Error):
    code = "no_capacity"


class InUse(Error):
    code = "in_use"


class Unsupported(Error):
    code = "unsupported"


class StaleEpoch(Error):
    code = "stale_epoch"


class StaleGeneration(Error):
    code = "stale_generation"


class TooLarge(Error):
    code = "too_large"


class TooSlow(Error):
    code = "too_slow"


class Unavailable(Error):
    code = "unavailable"


def as_error(cause: Error | OSError) -> Error:
    if isinstance(cause, Error):
        return cause
    is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return (NoCapacity if is_full else Unavailable)(explain(cause))


def explain(error: BaseException) -> str:
    """One line for any exception, without Python's `[Errno N]` noise."""
    if isinstance(error, OSError) and error.strerror:
        return (
            printable(f"{error.filename}: {error.strerror}") if error.filename else error.strerror
        )
    return str(error) or type(error).__name__


def printable(text: str) -> str:
    """File names and requests may hold bytes that are not UTF-8, which JSON cannot carry."""
    return text.encode(errors="replace").decode()
