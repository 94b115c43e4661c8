"""What the master and the operator do to the agent itself: epochs, reloads and kills."""

import time

from tests.soak.writer import Writer

_NO_CHANGE = "/v1/volumes/absent/claims/none"  # to delete it commits nothing but the epoch


class EpochWriter(Writer):
    """The state is the master's epoch."""

    kind = "epochs"

    def __init__(self, rig, random):
        super().__init__(rig, random, "/v1/epochs")

    def look(self):
        return next((item["epoch"] for item in self.rig.read(self.path)["items"]), None)

    def change(self):
        chance = self.random.random()
        if chance < 0.1:
            self.remove()
        elif chance < 0.3 and self.state:
            stale = self.rig.send("DELETE", _NO_CHANGE, by="master", Gpunode_Epoch=self.state - 1)
            assert stale is None or stale.problem == (409, "stale_epoch"), stale
        else:
            epoch = (self.state or 0) + 1
            self.write_to("DELETE", _NO_CHANGE, None, epoch, by="master", Gpunode_Epoch=epoch)

    def remove(self):
        self.write("DELETE", "/master", leads_to=None, by="socket")


class Operator:
    """Reloads the agent and, while `kills` is set, kills it. One thread, so they never overlap."""

    pause = 1.5

    def __init__(self, rig, random):
        self.rig, self.random = rig, random
        self.kills = False
        self._next_kill = 0.0

    def step(self):
        if self.kills and time.monotonic() > self._next_kill:
            self.rig.kill()
            self.rig.counts.add("kills")
            self.rig.start()
            self._next_kill = time.monotonic() + self.random.uniform(0, 12)
        else:
            self.rig.reload(
                metrics={"dcgm_names": self.random.random() < 0.5},
                buffers={"transfers": self.random.randint(1, 4)},
            )
            self.rig.counts.add("reloads")
