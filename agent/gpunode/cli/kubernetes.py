"""`gpunode kubernetes ...`. It parses with argparse, as typer would stay in memory."""

import argparse
import asyncio
import os
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from gpunode import logs
from gpunode.errors import Unsupported
from gpunode.kubernetes import manifests


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    if options.verb == "manifests":
        print(manifests.render(options.namespace, options.image), end="")
        return
    logs.configure()
    try:
        asyncio.run(_until_signal(_serve(options)))
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"{error}; install the extra, as in `pip install '.[kubernetes]'`"
        ) from None


async def _serve(options: argparse.Namespace) -> None:
    from gpunode.kubernetes.api import Cluster

    async with Cluster(options.kubeconfig) as cluster:
        if options.verb == "controller":
            from gpunode.kubernetes.controller.leader import Election
            from gpunode.kubernetes.controller.loop import Controller

            election = Election(cluster, options.namespace, options.lease_seconds)
            await election.run(lambda: Controller(cluster, options.namespace).run())
        else:
            from gpunode.kubernetes.plugin import program

            await program.run(
                cluster,
                namespace=options.namespace,
                node_name=options.node_name,
                kubelet_dir=options.kubelet_dir,
                root=options.root,
            )


async def _until_signal(program: Coroutine[object, object, None]) -> None:
    task = asyncio.create_task(program)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpunode kubernetes", allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)
    printer = verbs.add_parser(
        "manifests", help="print all that a cluster needs, for kubectl apply"
    )
    controller = verbs.add_parser("controller", help="keep each SharePod's pods")
    plugin = verbs.add_parser("plugin", help="offer this node's GPUs to the scheduler and kubelet")
    for verb in (printer, controller, plugin):
        verb.add_argument("--namespace", default="gpunode", help="gpunode's own; default: gpunode")
    for verb in (controller, plugin):
        verb.add_argument(
            "--kubeconfig", type=Path, metavar="FILE", help="default: the pod's account"
        )
    printer.add_argument(
        "--image", default=f"localhost/gpunode:{version('gpunode')}", help="default: %(default)s"
    )
    controller.add_argument(
        "--lease-seconds",
        type=int,
        choices=range(3, 601),
        default=15,
        metavar="N",
        help="how long a dead leader is waited for; default: 15",
    )
    plugin.add_argument(
        "--node-name", default=socket.gethostname().lower(), help="default: the host's"
    )
    plugin.add_argument("--kubelet-dir", type=Path, default="/var/lib/kubelet", metavar="DIR")
    plugin.add_argument(
        "--root",
        type=Path,
        default=os.environ.get("GPUNODE_ROOT") or "/",
        metavar="DIR",
        help="the agent's root; default: $GPUNODE_ROOT, or /",
    )
    return parser.parse_args(arguments)
