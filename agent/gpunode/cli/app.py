"""Every command, under one name."""

from importlib.metadata import version
from typing import Annotated

import typer

from gpunode.cli import (
    buffer,
    cordon,
    driver,
    epoch,
    gpus,
    health,
    repair,
    share,
    sim,
    slurm,
    status,
    volume,
)
from gpunode.cli.exec import exec_command
from gpunode.cli.options import command_group
from gpunode.errors import Invalid

app = command_group("The GPU node agent, and the commands that talk to it.")


@app.command()
def run() -> None:
    """Run the agent."""
    # Here for the list of commands: the entry point takes `gpunode run` before typer loads.
    raise Invalid("`run` must be the first argument")


@app.command()
def kubernetes() -> None:
    """Print the manifests for Kubernetes, or run its controller or plugin."""
    raise Invalid("`kubernetes` must be the first argument")  # listed here as `run` is


for command in (status.status, gpus.gpus, cordon.cordon, cordon.uncordon, repair.repair):
    app.command()(command)
app.command("exec", context_settings={"allow_interspersed_args": False})(exec_command)
app.add_typer(health.app, name="health")
app.add_typer(driver.app, name="driver")
app.add_typer(share.app, name="share")
app.add_typer(volume.app, name="volume")
app.add_typer(buffer.app, name="buffer")
app.add_typer(epoch.app, name="epoch")
app.add_typer(slurm.app, name="slurm")
app.add_typer(sim.app, name="sim")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpunode {version('gpunode')}")
        raise typer.Exit


@app.callback()
def take_global_options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass
