"""Decides which of the host's files make up one driver version's volume. It only reads."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.driver.models import Skipped
from gpunode.errors import explain
from gpunode.host import elf, ldcache
from gpunode.host.driver_root import DriverRoot

_LIBRARY_FOLDER = {64: "lib64", 32: "lib"}
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/usr/local/sbin")
_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
)


@dataclass
class Survey:
    """Keys are paths inside the volume."""

    copies: dict[str, Path] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)


def survey(root: DriverRoot, version: str) -> Survey:
    found = Survey()
    try:
        root.cached_libraries()
    except (OSError, ldcache.CorruptCache) as error:
        found.skipped.append(Skipped("/etc/ld.so.cache", explain(error)))
    for folder in root.library_folders():
        for name in sorted(os.listdir(root.resolve(folder))):
            if name.endswith(f".so.{version}"):
                _add_library(found, root, f"{folder.rstrip('/')}/{name}")
    for program in _PROGRAMS:
        _add_program(found, root, program)
    return found


def _add_library(found: Survey, root: DriverRoot, name: str) -> None:
    try:
        source = root.resolve(name)
        library = elf.inspect(source)
    except (OSError, elf.BadElf) as error:
        found.skipped.append(Skipped(name, explain(error)))
        return
    folder, file_name = _LIBRARY_FOLDER[library.bits], Path(name).name
    found.copies.setdefault(f"{folder}/{file_name}", source)
    if library.soname and library.soname != file_name and "/" not in library.soname:
        found.links.setdefault(f"{folder}/{library.soname}", file_name)


def _add_program(found: Survey, root: DriverRoot, program: str) -> None:
    for folder in _PROGRAM_FOLDERS:
        try:
            source = root.resolve(f"{folder}/{program}")
            elf.inspect(source)
        except FileNotFoundError:
            continue
        except (OSError, elf.BadElf) as error:
            found.skipped.append(Skipped(f"{folder}/{program}", explain(error)))
        else:
            found.copies[f"bin/{program}"] = source
        return
