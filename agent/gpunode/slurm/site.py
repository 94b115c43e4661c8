"""Slurm, the adapter's records and the nodes' agents, as seen from the controller host."""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from typing import Self, TypeVar

from gpunode.client import ApiError, Client, ClientError, Unreachable
from gpunode.credentials import client_tls, read_tokens
from gpunode.errors import Error, NotFound, explain
from gpunode.models import Buffer
from gpunode.slurm.commands import Slurm
from gpunode.slurm.records import Records
from gpunode.slurm.settings import Settings

T = TypeVar("T")
Step = Callable[[str, Client], Awaitable[T]]

_NODES_NAMED = 3


class Site:
    def __init__(self, settings: Settings, *, patient: bool = False) -> None:
        """With `patient`, a step outlasts an agent's restart and a busy slurmctld."""
        self._settings = settings
        self._patience = settings.patience if patient else 0
        self.slurm = Slurm(settings.slurm_bin, settings.slurm_conf, self._patience)
        self.records = Records(settings.state)
        self._clients: dict[str, Client] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    @cached_property
    def nodes(self) -> list[str]:
        return self.slurm.hostnames(self._settings.nodes)

    async def ask(self, nodes: Iterable[str], step: Step[T]) -> tuple[dict[str, T], dict[str, str]]:
        """Runs a repeatable step on all nodes at once. Returns the answers and the faults."""
        answers: dict[str, T] = {}
        faults: dict[str, str] = {}

        async def one(node: str) -> None:
            try:
                answers[node] = await self._insist(node, step)
            except (ClientError, Error, OSError) as error:
                faults[node] = explain(error)

        await asyncio.gather(*map(one, nodes))
        return dict(sorted(answers.items())), dict(sorted(faults.items()))

    async def each(self, nodes: Iterable[str], step: Step[T]) -> dict[str, T]:
        """Like `ask`, but raises any fault, once the other nodes have finished."""
        answers, faults = await self.ask(nodes, step)
        if faults:
            raise Error(summarise(faults))
        return answers

    async def _insist(self, node: str, step: Step[T]) -> T:
        deadline = None
        while True:
            try:
                return await step(node, self._client(node))
            except (Unreachable, ApiError) as error:
                deadline = deadline or time.monotonic() + self._patience
                may_pass = isinstance(error, Unreachable) or error.code == "unavailable"
                if not may_pass or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(1)

    def _client(self, node: str) -> Client:
        if node not in self._clients:
            if node not in self.nodes:  # a token goes only where the operator said
                raise NotFound("it has no agent: `nodes` in the adapter's settings leaves it out")
            url, token_file = self._settings.url_of(node), self._settings.token_file_of(node)
            token = read_tokens(token_file)[0] if token_file else None
            tls = self._tls if url.startswith("https") else None
            self._clients[node] = Client(url, token=token, tls=tls)
        return self._clients[node]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return client_tls(self._settings.ca_file, self._settings.cert_file, self._settings.key_file)


async def find_buffer(agent: Client, buffer_id: str) -> Buffer | None:
    try:
        return await agent.buffer(buffer_id)
    except ApiError as error:
        if error.code != "not_found":
            raise
        return None


def summarise(faults: Mapping[str, str]) -> str:
    """One line, short enough for a job's Reason however many nodes it has."""
    named = [f"{node}: {fault}" for node, fault in faults.items()]
    more = [f"and {len(named) - _NODES_NAMED} more nodes"] if len(named) > _NODES_NAMED else []
    return "; ".join(named[:_NODES_NAMED] + more)
