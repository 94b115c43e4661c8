"""Every model of the HTTP API. With `gpunode.client`, this is the public Python API."""

from gpunode.conditions import Condition
from gpunode.driver.models import Driver, Skipped
from gpunode.gpus.models import Gpu, Health, Reason, Telemetry
from gpunode.network.models import Nic
from gpunode.node.models import Epoch, Node, State
from gpunode.volumes.models import Failure, Pool, Volume, VolumeSpec, VolumeStatus

__all__ = [
    "Condition",
    "Driver",
    "Epoch",
    "Failure",
    "Gpu",
    "Health",
    "Nic",
    "Node",
    "Pool",
    "Reason",
    "Skipped",
    "State",
    "Telemetry",
    "Volume",
    "VolumeSpec",
    "VolumeStatus",
]
