"""What the kernel would show of a simulated machine in /proc and /sys."""

import platform

from gpunode.sim.machine import Machine
from gpunode.sim.tree import Link, Tree


def proc_files(machine: Machine) -> Tree:
    if machine.loaded_module is None:
        return {"driver": None}
    flavour = (
        f"Open Kernel Module for {platform.machine()}"
        if machine.open_module
        else f"{platform.machine()} Kernel Module"
    )
    banner = f"NVRM version: NVIDIA UNIX {flavour}  {machine.loaded_module}  Release Build\n"
    return {"driver/nvidia/version": banner}


def sys_files(machine: Machine) -> Tree:
    tree: Tree = {"bus/pci/devices": None}
    for card in machine.gpus:
        device = f"devices/pci{card.pci_bus_id[:7]}/{card.pci_bus_id}"
        tree |= {
            f"{device}/vendor": "0x10de\n",
            f"{device}/class": "0x030200\n",
            f"{device}/numa_node": f"{-1 if card.numa_node is None else card.numa_node}\n",
            f"bus/pci/devices/{card.pci_bus_id}": Link(f"../../../{device}"),
        }
    return tree
