"""Lets a background loop outlast a failure, and log it once."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from gpunode.client import ClientError
from gpunode.errors import Error, explain

log = structlog.get_logger()


class Complaint:
    def __init__(self, event: str) -> None:
        self._event = event
        self.cause: str | None = None  # of the last attempt, if it failed

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except (Error, ClientError, OSError) as error:
            if explain(error) != self.cause:
                log.warning(self._event, cause=explain(error))
            self.cause = explain(error)
        else:
            self.cause = None
