"""The few facts about an ELF file that decide whether and where it belongs."""

import platform
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

# By `uname -m`: the machine that each ELF class must name to run here.
_MACHINES = {
    "x86_64": {64: "EM_X86_64", 32: "EM_386"},
    "aarch64": {64: "EM_AARCH64", 32: "EM_ARM"},
    "ppc64le": {64: "EM_PPC64"},
}


class BadElf(ValueError):
    pass


@dataclass(frozen=True)
class Elf:
    bits: int
    is_shared: bool
    soname: str | None


def inspect(path: Path) -> Elf:
    """Raises BadElf unless the file is whole and built for this machine."""
    with path.open("rb") as file:
        try:
            elf = ELFFile(file)
            segments = list(elf.iter_segments())
            loaded = max(segment["p_offset"] + segment["p_filesz"] for segment in segments)
            length = max(loaded, elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"])
            sonames = [
                tag.soname  # type: ignore[attr-defined]
                for segment in segments
                if isinstance(segment, DynamicSegment)
                for tag in segment.iter_tags("DT_SONAME")
            ]
        except Exception as error:  # pyelftools raises whatever a damaged file trips it into
            raise BadElf(f"not a well-formed ELF file ({error!s:.100})") from error
    if (size := path.stat().st_size) < length:
        raise BadElf(f"cut short: {size} of {length} bytes")
    if _MACHINES.get(platform.machine(), {}).get(elf.elfclass) != elf["e_machine"]:
        raise BadElf(f"built for {elf['e_machine']}, not for {platform.machine()}")
    return Elf(elf.elfclass, elf["e_type"] == "ET_DYN", sonames[0] if sonames else None)
