"""Every command, under one name."""

from collections.abc import Callable
from importlib.metadata import version
from inspect import Parameter, Signature
from typing import Annotated

import typer

from gpunode.cli import (
    buffer,
    cordon,
    doctor,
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

app = command_group("The GPU node agent, and the commands that talk to it.", with_completion=True)


def _stand_in(name: str, *flags: str) -> Callable[..., None]:
    """The entry point takes `run` and `kubernetes` before typer loads, and argparse parses them.

    They are here for the list of commands and for completion. A test holds the flags to theirs.
    """

    def refuse(**_: object) -> None:
        raise Invalid(f"`{name}` must be the first argument")

    options = [
        Parameter(flag.replace("-", "_"), Parameter.KEYWORD_ONLY, default="", annotation=str)
        for flag in flags
    ]
    refuse.__signature__ = Signature(options)  # type: ignore[attr-defined]
    return refuse


app.command("run", help="Run the agent.")(_stand_in("run", "config", "root", "listen", "simulate"))
kubernetes = command_group("Print the manifests for Kubernetes, or run its controller or plugin.")
for verb, flags in {
    "manifests": ["image"],
    "controller": ["kubeconfig", "lease-seconds"],
    "plugin": ["kubeconfig", "node-name", "kubelet-dir", "root"],
}.items():
    kubernetes.command(verb)(_stand_in("kubernetes", "namespace", *flags))

for command in (
    status.status,
    doctor.doctor,
    gpus.gpus,
    cordon.cordon,
    cordon.uncordon,
    repair.repair,
):
    app.command()(command)
app.command("exec", context_settings={"allow_interspersed_args": False})(exec_command)
app.add_typer(health.app, name="health")
app.add_typer(driver.app, name="driver")
app.add_typer(share.app, name="share")
app.add_typer(volume.app, name="volume")
app.add_typer(buffer.app, name="buffer")
app.add_typer(epoch.app, name="epoch")
app.add_typer(slurm.app, name="slurm")
app.add_typer(kubernetes, name="kubernetes")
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
