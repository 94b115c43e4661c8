"""Slurm's own commands. Their plain formats are the same in every release; their JSON is not."""

import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from gpunode.errors import Invalid, NotFound
from gpunode.host import programs

# No field here is free text, so no user can forge a row.
_FIELDS = (
    "JobID State UserName ArrayJobID ArrayTaskID HetJobID HetJobOffset RestartCnt "
    "ReqNodes NodeList StartTime TimeLimit BurstBufferState"
)
_NOT_OVER = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "REQUEUE")
_NO_ANSWER = re.compile("timed out|Unable to contact|did not finish|Zero Bytes|standby mode")


class Job(NamedTuple):
    id: int
    state: str
    user: str
    array_job: str
    array_task: str
    het_job: int | None
    het_component: int
    restarts: int
    named_nodes: str
    nodes: str
    start: datetime | None
    time_limit: int | None
    buffer_state: str

    @property
    def is_over(self) -> bool:
        """Its processes may still be ending."""
        return not self.state.startswith(_NOT_OVER)

    @property
    def is_completing(self) -> bool:
        return self.state == "COMPLETING"


class Cluster(NamedTuple):
    name: str
    state_folder: Path


class Slurm:
    def __init__(
        self, programs_folder: Path | None = None, conf: Path | None = None, patience: float = 0
    ) -> None:
        """For `patience` seconds, a command that slurmctld does not answer is run again."""
        self._patience = patience
        self._folder = programs_folder
        self._env = {"SLURM_TIME_FORMAT": "%s"}
        if named := conf or os.environ.get("SLURM_CONF"):
            self._env["SLURM_CONF"] = str(named)

    def cluster(self) -> Cluster:
        config = dict(re.findall(r"(?m)^(\w+) += (.*)$", self._run("scontrol", "show", "config")))
        return Cluster(config["ClusterName"], Path(config["StateSaveLocation"]))

    def release(self) -> tuple[int, ...]:
        """Such as (22, 5). It does not contact slurmctld."""
        return tuple(map(int, re.findall(r"\d+", self._run("scontrol", "--version"))[:2]))

    def jobs(self, *selection: str) -> dict[int, Job]:
        columns = ",".join(f"{field}:|" for field in _FIELDS.split())
        rows = self._squeue(*selection, f"--Format={columns}")
        return {job.id: job for job in map(_parse_job, rows)}

    def job(self, job_id: int) -> Job:
        # The id of an array's last task, or of a first component, also selects the others.
        if job := self.jobs(f"--jobs={job_id}").get(job_id):
            return job
        raise NotFound(f"squeue does not list job {job_id}")

    def job_once_quiet(self, job_id: int) -> Job:
        """Waits while it is COMPLETING, a state that hides how it ended."""
        pause = 0.2
        while (job := self.job(job_id)).is_completing:
            time.sleep(pause)
            pause = min(pause * 1.5, 5)
        return job

    def job_name(self, job_id: int) -> str:
        rows = (row.partition("|") for row in self._squeue(f"--jobs={job_id}", "--format=%A|%j"))
        return next((name for found, _, name in rows if found == str(job_id)), "")

    def hostnames(self, hostlist: str) -> list[str]:
        if not hostlist:
            return []
        if not re.fullmatch(r"[\w\[][\w.,\[\]-]*", hostlist):  # scontrol would also take a file
            raise Invalid(f"{hostlist!r:.80} is not a list of nodes, such as gpu[01-16],big1")
        return list(dict.fromkeys(self._run("scontrol", "show", "hostnames", hostlist).split()))

    def node_reason(self, node: str) -> str | None:
        """Why the node is drained or down, if it is."""
        rows = self._run("sinfo", "--noheader", "--all", "--Node", f"--nodes={node}", "--format=%E")
        if not rows.strip():
            raise NotFound(f"no partition of Slurm has a node {node!r}; name it with --node")
        reason = rows.splitlines()[0].strip()
        return None if reason == "none" else reason

    def drain(self, node: str, reason: str) -> None:
        self._run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")

    def undrain(self, node: str) -> None:
        """Unlike RESUME, this leaves a node that is also down as it is."""
        self._run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN")

    def _squeue(self, *options: str) -> list[str]:
        return self._run("squeue", "--noheader", "--all", "--states=all", *options).splitlines()

    def _run(self, name: str, *arguments: str) -> str:
        program = str(self._folder / name) if self._folder else name
        give_up = time.monotonic() + self._patience
        while True:
            try:
                return programs.run(program, *arguments, deadline=50, env=self._env)
            except programs.ProgramFailed as error:
                if not _NO_ANSWER.search(error.detail) or time.monotonic() >= give_up:
                    raise
            time.sleep(1)


def _parse_job(row: str) -> Job:
    field = dict(zip(_FIELDS.split(), map(str.strip, row.split("|")), strict=False))
    start = _number(field["StartTime"])
    return Job(
        id=int(field["JobID"]),
        state=field["State"],
        user=field["UserName"],
        array_job=field["ArrayJobID"],
        array_task=field["ArrayTaskID"],
        het_job=_number(field["HetJobID"]) or None,
        het_component=_number(field["HetJobOffset"]) or 0,
        restarts=int(field["RestartCnt"]),
        named_nodes=field["ReqNodes"],
        nodes=field["NodeList"],
        start=datetime.fromtimestamp(start, UTC) if start else None,
        time_limit=_seconds(field["TimeLimit"]),
        buffer_state=field["BurstBufferState"],
    )


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _seconds(limit: str) -> int | None:
    """Of [[DAYS-]HOURS:]MINUTES:SECONDS. UNLIMITED and its kin are None."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit)
    if match is None:
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds or None
