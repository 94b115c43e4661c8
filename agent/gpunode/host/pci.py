"""What sysfs knows about PCI devices, with or without their driver."""

from pathlib import Path

from gpunode.host.files import read_attribute, read_number

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


class PciBus:
    def __init__(self, sys: Path) -> None:
        self._devices = sys / "bus/pci/devices"

    def nvidia_gpus(self) -> list[str] | None:
        """Their addresses, or None where the bus cannot be read."""
        try:
            devices = sorted(self._devices.iterdir())
        except OSError:
            return None
        return [
            device.name
            for device in devices
            if read_attribute(device / "vendor") == _NVIDIA
            and (read_attribute(device / "class") or "").startswith(_DISPLAY_CLASS)
        ]

    def numa_node(self, address: str) -> int | None:
        return read_number(self._devices / address / "numa_node")
