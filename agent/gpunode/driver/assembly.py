"""Fills a driver volume. It only ever adds: a running container may have any file mapped."""

import os
import shutil
from pathlib import Path

from gpunode.driver.models import Skipped
from gpunode.driver.survey import Survey
from gpunode.errors import explain
from gpunode.host.files import replacing

FOLDERS = ("bin", "lib", "lib64")


def assemble(volume: Path, found: Survey) -> list[Skipped]:
    """Blocks. Returns what could not be copied."""
    skipped = []
    for folder in FOLDERS:
        (volume / folder).mkdir(parents=True, exist_ok=True)
    for name, source in found.copies.items():
        try:
            if not (volume / name).exists():
                with source.open("rb") as original, replacing(volume / name, 0o755) as copy:
                    shutil.copyfileobj(original, copy)
        except OSError as error:
            skipped.append(Skipped(str(source), f"cannot copy: {explain(error)}"))
    for name, target in found.links.items():
        link = volume / name
        if link.with_name(target).exists() and not link.is_symlink():
            link.symlink_to(target)
    return skipped


def list_files(volume: Path) -> list[str]:
    return [
        f"{folder}/{name}"
        for folder in FOLDERS
        for name in sorted(os.listdir(volume / folder))
        if not name.startswith(".")
    ]
