"""What nvidia-smi says, in the API's units and spelling. It shares no code with the agent."""

import csv
import subprocess
from xml.etree import ElementTree

MIB = 2**20


class Failed(Exception):
    pass


def sysfs_address(bus_id):
    """00000000:3A:00.0 becomes 0000:3a:00.0."""
    domain, rest = bus_id.lower().split(":", 1)
    return f"{int(domain, 16):04x}:{rest}"


def from_mib(text):
    return int(text) * MIB


# By our name: the property in `nvidia-smi --help-query-gpu`, and how to read its value.
PROPERTIES = {
    "uuid": ("uuid", str),
    "index": ("index", int),
    "name": ("name", str),
    "serial": ("serial", str),
    "pci_bus_id": ("pci.bus_id", sysfs_address),
    "compute_capability": ("compute_cap", str),
    "memory": ("memory.total", from_mib),
    "memory_reserved": ("memory.reserved", from_mib),
    "driver_version": ("driver_version", str),
}


def cards():
    """Each card's fields, by UUID and in index order."""
    found = query(PROPERTIES)
    # The minor number is only in the full report.
    for gpu in ElementTree.fromstring(run("-q", "-x")).findall("gpu"):
        found[gpu.findtext("uuid")]["minor"] = _read(gpu.findtext("minor_number"), int)
    return found


def query(properties):
    """Reads any table like PROPERTIES, afresh, and gives each card's values by UUID."""
    names = ",".join(name for name, _ in properties.values())
    lines = run(f"--query-gpu=uuid,{names}", "--format=csv,noheader,nounits").splitlines()
    return {
        uuid: {
            field: _read(text, convert)
            for (field, (_, convert)), text in zip(properties.items(), texts, strict=True)
        }
        for uuid, *texts in csv.reader(lines, skipinitialspace=True)
    }


def run(*arguments):
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60
        )
    except FileNotFoundError:
        raise Failed("nvidia-smi is not on the PATH") from None
    except subprocess.TimeoutExpired as error:
        raise Failed(f"nvidia-smi has not answered for {error.timeout:.0f} s") from None
    if done.returncode:
        said = " ".join((done.stdout + done.stderr).split())
        raise Failed(f"nvidia-smi ended with status {done.returncode}: {said}")
    return done.stdout


def _read(text, convert):
    """What it cannot tell is N/A, or a reason in brackets: [N/A], [Insufficient Permissions]."""
    return None if text == "N/A" or text.startswith("[") else convert(text)
