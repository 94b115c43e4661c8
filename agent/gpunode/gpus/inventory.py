"""The node's GPUs: samples the driver, keeps the dated result and saves the info file."""

import asyncio
import time
from pathlib import Path

from msgspec.structs import asdict, replace

from gpunode.conditions import Condition
from gpunode.config import GpusConfig, HostConfig
from gpunode.errors import explain
from gpunode.gpus import info_file
from gpunode.gpus.absence import NO_GPU, explain_absence
from gpunode.gpus.models import Gpu, Health, Reason
from gpunode.gpus.probe import Outcome, Probe
from gpunode.gpus.sample import Card, Sample
from gpunode.host.pci import PciBus
from gpunode.host.tasks import Alarm, in_thread
from gpunode.store.revision import Revision


class Inventory:
    def __init__(
        self, config: GpusConfig, host: HostConfig, default_info_file: Path, revision: Revision
    ) -> None:
        """Blocks. Until NVML answers, the inventory is what the info file last said."""
        self._config = config
        self._default_info_file = default_info_file
        self._revision = revision
        self._probe = Probe(host)
        self._bus = PciBus(host.sys)
        self._alarm = Alarm()
        saved = info_file.load(self.info_path)
        self.driver_version = saved.driver_version or None
        self.cuda_version: str | None = None
        self.gpus = [Gpu(uuid=uuid) for uuid in saved.uuids]
        self.conditions: list[Condition] = []
        self.sampled_at: float | None = None
        self.discovered = asyncio.Event()

    @property
    def info_path(self) -> Path:
        return self._config.info_file or self._default_info_file

    def reconfigure(self, config: GpusConfig) -> None:
        self._config = config
        self._alarm.ring()

    async def run(self) -> None:
        try:
            while True:
                outcome = await self._probe.sample(self._config.deadline)
                before = self._watched_state()
                await self._take(outcome)
                if self._watched_state() != before:
                    self._revision.advance()
                self._revision.note_telemetry()
                self.discovered.set()
                await self._alarm.sleep(self._config.interval)
        finally:
            await self._probe.stop()

    async def _take(self, outcome: Outcome) -> None:
        if isinstance(outcome, Sample):
            gpus = await in_thread(lambda: [self._describe(card) for card in outcome.cards])
            unsaved = await self._save(info_file.describe(outcome.driver_version, outcome.cards))
            self.gpus, self.sampled_at = gpus, time.monotonic()
            self.driver_version, self.cuda_version = outcome.driver_version, outcome.cuda_version
            self.conditions = unsaved + [
                Condition("gpu_unreadable", f"the GPU at index {index} does not answer: {error}")
                for index, error in outcome.unreadable.items()
            ]
            if not gpus and not outcome.unreadable:
                self.conditions.append(NO_GPU)
            return
        absence = explain_absence(outcome, await in_thread(self._bus.nvidia_gpus), bool(self.gpus))
        if absence == NO_GPU:
            self.conditions = [absence, *await self._save(info_file.NO_GPUS)]
            self.gpus, self.driver_version, self.cuda_version = [], None, None
        else:
            health = Health(reasons=[Reason(code=absence.code, evidence=absence.detail)])
            self.gpus = [replace(gpu, health=health, telemetry=None) for gpu in self.gpus]
            self.conditions = [absence]

    def _describe(self, card: Card) -> Gpu:
        numa_node = self._bus.numa_node(card.pci_bus_id) if card.pci_bus_id else None
        return Gpu(**asdict(card), numa_node=numa_node, health=Health(state="healthy"))

    async def _save(self, info: info_file.GpuInfo) -> list[Condition]:
        try:
            await in_thread(info_file.save, self.info_path, info)
        except OSError as error:
            return [Condition("info_file_unwritable", f"cannot write {explain(error)}")]
        return []

    def _watched_state(self) -> object:
        gpus = [replace(gpu, telemetry=None) for gpu in self.gpus]
        return gpus, self.conditions, self.driver_version, self.cuda_version
