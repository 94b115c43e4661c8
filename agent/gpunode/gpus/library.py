"""Which libnvidia-ml to load, and which version the host has installed. Both block."""

import re
from contextlib import suppress
from pathlib import Path

from gpunode.config import HostConfig
from gpunode.host.driver_root import VERSION, DriverRoot, loaded_module_version

_SONAME = "libnvidia-ml.so.1"


class NvmlLibrary:
    def __init__(self, host: HostConfig, driver_volumes: Path) -> None:
        self._host = host
        self._root = DriverRoot(host.driver_root)
        self._driver_volumes = driver_volumes
        self._link: str | None = None

    def choose(self) -> Path | None:
        """Only the loaded module's version answers. After an upgrade, our copy is the last one."""
        installed = self._root.find_library(_SONAME)
        self._link = f"{self._root.name_of(installed.parent)}/{_SONAME}" if installed else None
        if module := loaded_module_version(self._host.proc):
            name = f"libnvidia-ml.so.{module}"
            copy = self._driver_volumes / module / "lib64" / name
            return self._root.find_library(name) or (copy if copy.is_file() else installed)
        return installed

    def installed_version(self) -> str | None:
        """The version that a program on the host would load. Cheap enough for every sample."""
        with suppress(OSError):
            if self._link and (
                match := re.search(rf"\.so\.({VERSION})$", self._root.resolve(self._link).name)
            ):
                return match[1]
        return None
