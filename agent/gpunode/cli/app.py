"""Every command, under one name."""

from importlib.metadata import version
from typing import Annotated

import typer

from gpunode.cli import driver, epoch, gpus, run, status, volume
from gpunode.cli.options import command_group

app = command_group("The GPU node agent, and the commands that talk to it.")
for command in (run.run, status.status, gpus.gpus, driver.driver):
    app.command()(command)
app.add_typer(volume.app, name="volume")
app.add_typer(epoch.app, name="epoch")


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
