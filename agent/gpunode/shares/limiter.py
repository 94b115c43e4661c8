"""The limiter's libraries for one driver, and whether they work with it. It blocks."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from gpunode.driver.volume import Assembled, prepare_folder
from gpunode.errors import Unavailable
from gpunode.host import programs
from gpunode.host.files import replace_link, replacing
from gpunode.layout import NATIVE
from gpunode.shares.record import WHOLE, ShareRecord, Terms
from gpunode.shares.state import ShareFolder
from gpunode.units import MIB

# By library: the private name under which the limiter's copy needs the real one.
PRIVATE_NAMES = {"libcuda": "libgpunode-cuda.so", "libnvidia-ml": "libgpunode-nvml.so"}
_TEST_MEMORY = 64 * MIB


@dataclass(frozen=True)
class Limiter:
    folder: Path
    volume: Assembled
    turns: Path  # the folder of the agent's socket

    def shim(self, library: str) -> Path:
        return self.folder / f"{library}.so"

    def real(self, library: str) -> Path:
        return self.volume.path / self.volume.contents.links[f"lib64/{library}.so.1"]

    def links(self) -> dict[str, Path]:
        """What makes a share's folder, put first on the library path, limit a host program."""
        links = {"turns": self.turns}
        for library, private in PRIVATE_NAMES.items():
            links |= dict.fromkeys((f"{library}.so", f"{library}.so.1"), self.shim(library))
            links[private] = self.real(library)
        return links

    @property
    def backstop(self) -> Path:
        """The limiter with no share, so it refuses. Without it, a program that finds its share's
        folder deleted or closed would go on along the library path to the plain driver."""
        return self.folder / f"backstop-{self.volume.version}"

    @property
    def pass_mark(self) -> Path:
        return self.folder / f"passed-{self.volume.version}"

    def test(self, gpu: str, scratch: Path) -> None:
        """Raises Unavailable unless a program on that GPU is limited. A pass is remembered."""
        terms = Terms(request=0, limit=WHOLE, memory=_TEST_MEMORY)
        record = ShareRecord(
            id="self-test",
            token="-" * 32,
            generation=1,
            terms=terms,
            first_terms=terms,
            gpus=[gpu],
            gpu_id="",
            usable_memory=None,
            is_whole=False,
        )
        folder = ShareFolder(scratch)
        try:
            folder.provide(record, self.links())
            env = host_env(record, self.volume, folder.state)
            arguments = ("-P", "-m", "gpunode.shares.self_test", _TEST_MEMORY, folder.ledger)
            programs.run(sys.executable, *arguments, deadline=30, env=env)
        finally:
            folder.retire()
        self.pass_mark.touch()


def install(run_folder: Path, volume: Assembled, turns: Path) -> Limiter:
    """Each build gets a folder of its own, so that upgrading the agent changes no running job."""
    try:
        built = {name: (NATIVE / f"limiter-{name}.so").read_bytes() for name in PRIVATE_NAMES}
    except FileNotFoundError:
        raise Unavailable("the limiter is not built; run `make -C native`") from None
    digest = hashlib.sha256(b"".join(built.values())).hexdigest()[:12]
    limiter = Limiter(run_folder / digest, volume, turns)
    if trouble := prepare_folder(limiter.folder, needed=0):
        raise Unavailable(trouble[0].detail)
    for name, content in built.items():
        if not limiter.shim(name).exists():
            with replacing(limiter.shim(name), 0o755) as file:
                file.write(content)
    limiter.backstop.mkdir(exist_ok=True)
    for name, target in limiter.links().items():
        replace_link(limiter.backstop / name, str(target))
    return limiter


def host_env(record: ShareRecord, volume: Assembled, *ahead: Path) -> dict[str, str]:
    """`ahead` are folders of libraries that come before the driver's."""
    libraries = [*ahead, volume.path / "lib64"]
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(record.gpus),
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
