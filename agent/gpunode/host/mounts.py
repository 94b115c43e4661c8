"""This process's mount table."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    target: Path
    filesystem: str
    source: str
    options: frozenset[str]


def table() -> list[Mount]:
    return [_parse(line) for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]


def at(path: Path) -> Mount | None:
    """The topmost mount whose mount point is `path`."""
    path = path.resolve()
    return next((mount for mount in reversed(table()) if mount.target == path), None)


def under(path: Path) -> list[Mount]:
    path = path.resolve()
    return [mount for mount in table() if mount.target.is_relative_to(path)]


def _parse(line: bytes) -> Mount:
    fields = [_unescape(field) for field in line.split(b" ")]
    filesystem, source, filesystem_options = fields[fields.index("-", 6) + 1 :][:3]
    options = frozenset(fields[5].split(",") + filesystem_options.split(","))
    return Mount(Path(fields[4]), filesystem, source, options)


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))
