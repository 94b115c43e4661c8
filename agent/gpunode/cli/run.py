"""`gpunode run`."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from gpunode import config, logs
from gpunode.cli.options import Root, command_group
from gpunode.errors import Forbidden, explain
from gpunode.host.lock import own_root
from gpunode.layout import SYSTEM_CONFIG, Layout

app = command_group("")


@app.callback()
def keep_run_a_subcommand() -> None:
    pass


@app.command()
def run(
    config_file: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help=f"Default, without --root: {SYSTEM_CONFIG}."),
    ] = None,
    root: Root = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Overrides api.listen.")
    ] = None,
    simulate: Annotated[
        str | None,
        typer.Option(
            metavar="PROFILE_OR_FILE",
            help="Run against a simulated driver: h100x8, a100-mig, rtx4080, none, or your own.",
        ),
    ] = None,
) -> None:
    """Run the agent."""
    # Imported here, so that the other commands start without them.
    from gpunode.daemon import Daemon
    from gpunode.sim.machine import load_profile
    from gpunode.sim.simulator import Simulator

    layout = Layout(root or Path("/"))
    profile = None if simulate is None else load_profile(simulate)
    simulator = Simulator(layout.simulator)

    def read_config() -> config.Config:
        path = config_file or (SYSTEM_CONFIG if root is None and SYSTEM_CONFIG.exists() else None)
        settings = config.load(path) if path else config.Config()
        if listen is not None:
            settings = replace(settings, api=replace(settings.api, listen=listen))
        return settings if profile is None else replace(settings, host=simulator.host)

    settings = read_config()
    logs.configure(settings.log.level, settings.log.format)
    os.umask(0o022)  # jobs must reach the driver volume and their own; secrets get their own mode
    try:
        with own_root(layout):
            if profile is not None:
                simulator.install(profile)
            daemon = Daemon(layout, settings, read_config, simulated=profile is not None)
            asyncio.run(daemon.run())
    except PermissionError as error:
        raise Forbidden(f"{explain(error)}; run as root, or give a --root of your own") from None
