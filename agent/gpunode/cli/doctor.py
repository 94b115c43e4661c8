"""`gpunode doctor`."""

import asyncio
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from gpunode.cli import output
from gpunode.layout import Layout

if TYPE_CHECKING:
    from gpunode.doctor.examination import Report

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}


def doctor(
    root: Annotated[
        Path | None, typer.Option(envvar="GPUNODE_ROOT", metavar="DIR", help="The agent's root.")
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="Default: the one that the agent uses."),
    ] = None,
    bundle_file: Annotated[
        Path | None,
        typer.Option("--bundle", metavar="FILE", help="Write a tar.gz for support, secrets apart."),
    ] = None,
    deadline: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="For each check.")
    ] = 10,
    as_json: output.AsJson = False,
) -> None:
    """Check this machine and name each fix. It changes nothing, and a fault exits with 1."""
    # Most of the daemon, which other commands need not load.
    from gpunode import logs
    from gpunode.doctor import bundle
    from gpunode.doctor.examination import Examination
    from gpunode.doctor.patient import Patient

    logs.configure("error")  # the agent's parts would log what the findings say
    if bundle_file:
        bundle.require_usable(bundle_file)
    with tempfile.TemporaryDirectory(prefix="gpunode-doctor-", ignore_cleanup_errors=True) as own:
        patient = Patient(layout=Layout(root or Path("/")), scratch=Path(own), deadline=deadline)
        report = asyncio.run(Examination(patient, root, config_file).run())
        (output.print_json if as_json else _print_report)(report)
        if bundle_file:
            asyncio.run(bundle.write(bundle_file, patient, report))
            print(f"Wrote {bundle_file}.", file=sys.stderr)
    raise typer.Exit(int(report.has_fault))


def _print_report(report: "Report") -> None:
    if report.simulated:
        output.console.print(f"SIMULATED: the driver and GPUs are those under {report.root}.\n")
    rows = []
    for finding in report.findings:
        words = output.text(finding.cause)
        if finding.code not in ("ok", "not_checked"):
            words += output.text(f" [{finding.code}]")  # all that a caller without rights is told
        if finding.level != "ok":
            words += Text.assemble("\n", ("fix: ", "bold"), output.text(finding.fix))
        rows.append([Text(finding.level, _STYLES[finding.level]), finding.check, words])
    output.print_table(["level", "check", "finding"], rows)
    counts = Counter(finding.level for finding in report.findings)
    output.console.print(f"\nFaults: {counts['fault']}. Warnings: {counts['warning']}.")
