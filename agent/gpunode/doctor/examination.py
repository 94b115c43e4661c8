"""Decides which checks can run, and runs them."""

import asyncio
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpunode import config
from gpunode.doctor import findings, outside, running
from gpunode.doctor.engines import check_engines
from gpunode.doctor.findings import Finding, not_checked, ok, problem
from gpunode.doctor.patient import Patient
from gpunode.doctor.stopped import StoppedAgent, check_pools
from gpunode.errors import Invalid, NotFound
from gpunode.layout import SYSTEM_CONFIG
from gpunode.node.cdi_specs import spec_folder
from gpunode.sim.simulator import Simulator
from gpunode.volumes.pool_probe import nearest_existing

_WATCHED_BY_THE_AGENT = ("driver", "gpus", "devices", "pools", "store", "work")
_SET_BY_THE_CONFIG = ("cdi", "engines", "credentials", "network")


class Report(Struct, frozen=True, kw_only=True):
    hostname: str
    root: str
    simulated: bool
    findings: list[Finding]

    @property
    def has_fault(self) -> bool:
        return any(finding.level == "fault" for finding in self.findings)


class Examination:
    def __init__(self, patient: Patient, root: Path | None, config_file: Path | None) -> None:
        self._patient = patient
        self._root = root
        self._config_file = config_file
        self._pid: int | None = None

    async def run(self) -> Report:
        patient = self._patient
        found = await patient.blocking("store", self._look_at_root)
        found += await patient.blocking("config", self._read_config)
        agent = await running.ask(patient, self._pid)
        if patient.node:
            patient.simulated = patient.node.simulated
        if patient.simulated:
            patient.config = replace(patient.config, host=Simulator(patient.layout.simulator).host)
        found += agent + await self._look_inside(is_down=agent[0].code == "agent_down")
        found += await self._look_from_outside(is_silent=agent[0].code == "agent_silent")
        return Report(
            hostname=socket.gethostname(),
            root=str(patient.layout.root),
            simulated=patient.simulated,
            findings=findings.arrange(found),
        )

    def _look_at_root(self) -> list[Finding]:
        patient, layout = self._patient, self._patient.layout
        patient.has_rights = os.geteuid() == 0  # known even if the disk then hangs
        patient.has_rights |= os.access(nearest_existing(layout.state), os.W_OK)
        self._pid = running.lock_holder(layout)
        try:
            Simulator(layout.simulator).profile()
        except (NotFound, ValueError):
            return []
        # A trial that was left on the real root must not hide the real driver.
        patient.simulated = layout.root != Path("/")
        return []

    def _read_config(self) -> list[Finding]:
        path = self._config_file or (running.config_file_of(self._pid) if self._pid else None)
        if path is None and self._root is None and SYSTEM_CONFIG.exists():
            path = SYSTEM_CONFIG
        if path and path.is_file():
            path.open("rb").close()  # a file that only we cannot read is not a bad one
        try:
            self._patient.config = config.find(path, self._root)
        except Invalid as error:
            return [problem("config_invalid", error.detail)]
        self._patient.has_config = True
        return [ok("config", f"{path} is valid" if path else "there is no file; defaults apply")]

    async def _look_inside(self, *, is_down: bool) -> list[Finding]:
        patient = self._patient
        if patient.node and patient.node.ready:
            if not (patient.has_config and patient.has_rights):
                return []
            # The pools in the file may not be the ones in force.
            found = await check_pools(patient, set(), {})
            told = {condition.detail for condition in patient.node.conditions}
            return [f for f in found if f.level == "fault" and f.cause not in told]
        if not is_down:
            why = "the agent has them in hand, and has not told"
            return [not_checked(c, why, "see the agent's finding") for c in _WATCHED_BY_THE_AGENT]
        if not patient.has_config:
            return _for_want_of_config(_WATCHED_BY_THE_AGENT)
        return await StoppedAgent(patient).examine()

    async def _look_from_outside(self, *, is_silent: bool) -> list[Finding]:
        patient = self._patient
        if not patient.has_config:
            return _for_want_of_config(_SET_BY_THE_CONFIG)
        folder = spec_folder(patient.config.cdi, patient.layout)
        checks: dict[str, Callable[[], list[Finding]]] = {
            "cdi": partial(outside.check_cdi, patient),
            "engines": partial(check_engines, folder, patient.deadline / 4),
            "credentials": partial(outside.check_credentials, patient),
            "network": self._check_address if not is_silent else _address_is_the_agents,
        }
        results = await asyncio.gather(*(patient.blocking(*check) for check in checks.items()))
        return [found for result in results for found in result]

    def _check_address(self) -> list[Finding]:
        found = outside.check_address(self._patient)
        if found[0].level == "fault" and running.lock_holder(self._patient.layout):
            return _address_is_the_agents()  # it has started since we asked
        return found


def _address_is_the_agents() -> list[Finding]:
    return [not_checked("network", "an agent may hold the address", "run the doctor again")]


def _for_want_of_config(checks: tuple[str, ...]) -> list[Finding]:
    return [not_checked(check, "it needs the config", "see its finding") for check in checks]
