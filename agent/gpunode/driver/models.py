"""The driver volume as the API shows it."""

from msgspec import Struct

CONTAINER_PATH = "/usr/local/nvidia"


class Skipped(Struct, frozen=True):
    """A file of the host that was left out of the volume."""

    path: str
    reason: str


class Driver(Struct, frozen=True, kw_only=True):
    """`host_path` holds bin, lib and lib64, and `files` are relative to it."""

    version: str | None = None
    cuda_version: str | None = None
    host_path: str | None = None
    container_path: str = CONTAINER_PATH
    files: list[str] = []
    skipped: list[Skipped] = []
    info_file: str | None = None
