"""The node under examination, and the bounds within which every check of it runs."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.config import Config
from gpunode.doctor.findings import AS_ROOT, Finding, not_checked
from gpunode.errors import Error, explain
from gpunode.gpus.models import Gpu, HealthEvent
from gpunode.host.tasks import in_thread
from gpunode.layout import Layout
from gpunode.node.models import Node


@dataclass(kw_only=True)
class Patient:
    """The checks fill in what they learn, for later checks and for the bundle."""

    layout: Layout
    scratch: Path  # the doctor's own, and the only place where it writes
    deadline: float
    config: Config = field(default_factory=Config)
    has_config: bool = False  # False if the file cannot be used, and `config` is the default
    has_rights: bool = False  # those of the agent's user
    simulated: bool = False
    node: Node | None = None  # as a running agent tells it
    gpus: list[Gpu] = field(default_factory=list)
    history: list[HealthEvent] | None = None

    async def blocking(self, check: str, look: Callable[[], list[Finding]]) -> list[Finding]:
        return await self.bounded(check, in_thread(look))

    async def bounded(
        self, check: str, look: Awaitable[list[Finding]], extra_seconds: float = 0
    ) -> list[Finding]:
        """A check that hangs or cannot read says so, and spoils no other."""
        seconds = self.deadline + extra_seconds
        try:
            async with asyncio.timeout(seconds):
                return await look
        except TimeoutError:
            fix = "look for a hung disk or mount in `dmesg`, or raise --deadline"
            return [Finding(check, "fault", "check_hung", f"no answer within {seconds:g} s", fix)]
        except PermissionError as error:
            return [not_checked(check, explain(error), AS_ROOT)]
        except (Error, OSError) as error:
            return [not_checked(check, explain(error), "mend that, and run the doctor again")]
