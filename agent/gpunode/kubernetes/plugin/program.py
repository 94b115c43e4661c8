"""Builds the plugin's parts and runs them."""

import asyncio
from contextlib import closing
from pathlib import Path

from gpunode.client import Client
from gpunode.kubernetes.api import Cluster
from gpunode.kubernetes.plugin.agent import AgentView
from gpunode.kubernetes.plugin.claims import Claims
from gpunode.kubernetes.plugin.node import Node
from gpunode.kubernetes.plugin.publisher import Publisher
from gpunode.kubernetes.plugin.reporter import Reporter
from gpunode.kubernetes.plugin.services import Driver
from gpunode.kubernetes.plugin.sockets import Sockets
from gpunode.kubernetes.plugin.sweeper import Sweeper


async def run(
    cluster: Cluster, *, namespace: str, node_name: str, kubelet_dir: Path, root: Path
) -> None:
    """When it ends, shares and slices stay, so that an update disturbs no pod."""
    async with Client.local(root) as client:
        node, agent = Node(cluster, node_name), AgentView(client)
        sweeper = Sweeper(cluster, node, client, agent.announce)
        claims = Claims(cluster, client, sweeper)
        with closing(Sockets(kubelet_dir, Driver(node_name, claims, agent))) as sockets:
            await sockets.open()
            async with asyncio.TaskGroup() as group:
                group.create_task(sockets.keep())
                group.create_task(agent.run())
                group.create_task(sweeper.run())
                group.create_task(Publisher(cluster, node, agent, sweeper.abandoned).run())
                group.create_task(Reporter(cluster, namespace, node, agent).run())
