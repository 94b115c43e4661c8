"""`gpunode run`. It parses with argparse, as typer would stay in the daemon's memory: 9 MiB."""

import argparse
import asyncio
import os
import resource
from pathlib import Path

from msgspec.structs import replace

from gpunode import config, logs
from gpunode.daemon import Daemon
from gpunode.errors import Forbidden, explain
from gpunode.host import libc
from gpunode.host.lock import own_root
from gpunode.layout import SYSTEM_CONFIG, Layout
from gpunode.sim.machine import load_profile, profile_names
from gpunode.sim.simulator import Simulator


def run(arguments: list[str]) -> None:
    options = _parse(arguments)
    layout = Layout(options.root or Path("/"))
    profile = None if options.simulate is None else load_profile(options.simulate)
    simulator = Simulator(layout.simulator)

    def read_config() -> config.Config:
        settings = config.find(options.config, options.root)
        if options.listen is not None:
            settings = replace(settings, api=replace(settings.api, listen=options.listen))
        return settings if profile is None else replace(settings, host=simulator.host)

    settings = read_config()
    logs.configure(settings.log.level, settings.log.format)
    libc.keep_heap_small()
    os.umask(0o022)  # jobs must reach the driver volume and their own; secrets get their own mode
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each limited process is a connection
    try:
        with own_root(layout, advice="stop it, or give this one another --root"):
            if profile is not None:
                simulator.install(profile)
            daemon = Daemon(layout, settings, read_config, simulated=profile is not None)
            asyncio.run(daemon.run())
    except PermissionError as error:
        raise Forbidden(f"{explain(error)}; run as root, or give a --root of your own") from None


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "gpunode run", description="Run the agent.", allow_abbrev=False
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"default, without --root: {SYSTEM_CONFIG}"
    )
    parser.add_argument(
        "--root",
        type=Path,
        metavar="DIR",
        default=os.environ.get("GPUNODE_ROOT") or None,
        help="keep all files under this folder; default: $GPUNODE_ROOT, or /",
    )
    parser.add_argument("--listen", metavar="HOST:PORT", help="overrides api.listen")
    parser.add_argument(
        "--simulate",
        metavar="PROFILE_OR_FILE",
        help=f"run against a simulated driver: {', '.join(profile_names())}, or your own",
    )
    return parser.parse_args(arguments)
