"""What the kernel would show of a simulated machine in /proc and /sys."""

import platform

from gpunode.sim.machine import Card, Machine, Nic
from gpunode.sim.tree import Link, Tree

_CPUS_PER_NODE = 56


def proc_files(machine: Machine, boot_id: str) -> Tree:
    tree: Tree = {"sys/kernel/random/boot_id": f"{boot_id}\n"}
    if machine.loaded_module is None:
        return tree
    flavour = (
        f"Open Kernel Module for {platform.machine()}"
        if machine.open_module
        else f"{platform.machine()} Kernel Module"
    )
    banner = f"NVRM version: NVIDIA UNIX {flavour}  {machine.loaded_module}  Release Build\n"
    return tree | {"driver/nvidia/version": banner}


def sys_files(machine: Machine, machine_id: str) -> Tree:
    tree: Tree = {"bus/pci/devices": None, "class/dmi/id/product_uuid": f"{machine_id}\n"}
    for card in machine.gpus:
        tree |= _pci_device(card, vendor="0x10de", kind="0x030200")
    for number, nic in enumerate(machine.nics):
        device, interface = _device_folder(nic), f"class/net/{nic.name}"
        tree |= _pci_device(nic, vendor="0x15b3", kind="0x020700") | {
            f"{interface}/device": Link(f"../../../{device}"),
            f"{interface}/address": f"02:00:00:00:00:{number:02x}\n",
            f"{interface}/operstate": "up\n",
            f"{interface}/mtu": "4092\n",
            f"{interface}/speed": f"{nic.megabits or -1}\n",
        }
        if nic.rdma_device:
            tree[f"{device}/infiniband/{nic.rdma_device}"] = None
    return tree


def _pci_device(device: Card | Nic, vendor: str, kind: str) -> Tree:
    folder, node = _device_folder(device), device.numa_node
    first_cpu = (node or 0) * _CPUS_PER_NODE
    return {
        f"{folder}/vendor": f"{vendor}\n",
        f"{folder}/class": f"{kind}\n",
        f"{folder}/numa_node": f"{-1 if node is None else node}\n",
        f"{folder}/local_cpulist": f"{first_cpu}-{first_cpu + _CPUS_PER_NODE - 1}\n",
        f"bus/pci/devices/{device.pci_bus_id}": Link(f"../../../{folder}"),
    }


def _device_folder(device: Card | Nic) -> str:
    path = [*device.bridges, device.pci_bus_id]
    return f"devices/pci{path[0][:7]}/{'/'.join(path)}"
