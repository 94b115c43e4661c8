"""What nvidia-smi says, in the API's units and spelling. It shares no code with the agent."""

import csv
import re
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


def from_mhz(text):
    return int(text) * 10**6


def flag(text):
    """The spelling depends on the property and the driver."""
    return {"Enabled": True, "Yes": True, "1": True, "Disabled": False, "No": False, "0": False}[
        text
    ]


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
    "mig_enabled": ("mig.mode.current", flag),
    "driver_version": ("driver_version", str),
}
TELEMETRY = {
    "memory_used": ("memory.used", from_mib),
    "memory_free": ("memory.free", from_mib),
    "temperature": ("temperature.gpu", int),
    "power": ("power.draw", float),
    "power_limit": ("enforced.power.limit", float),
    "sm_clock": ("clocks.sm", from_mhz),
    "memory_clock": ("clocks.mem", from_mhz),
    "pcie_generation": ("pcie.link.gen.current", int),
    "pcie_width": ("pcie.link.width.current", int),
    "pcie_max_width": ("pcie.link.width.max", int),
    "ecc_corrected": ("ecc.errors.corrected.volatile.total", int),
    "ecc_uncorrected": ("ecc.errors.uncorrected.volatile.total", int),
    "persistence_mode": ("persistence_mode", flag),
}
# From `nvidia-smi --help-query-remapped-rows`.
REMAPPED_ROWS = {
    "remapped_rows_correctable": ("remapped_rows.correctable", int),
    "remapped_rows_uncorrectable": ("remapped_rows.uncorrectable", int),
    "row_remap_pending": ("remapped_rows.pending", flag),
    "row_remap_failed": ("remapped_rows.failure", flag),
}


def cards():
    """Each card's fields, by UUID and in index order."""
    found = query(PROPERTIES)
    # The minor number is only in the full report.
    for uuid, gpu in _full_report().items():
        found[uuid]["minor"] = _read(gpu.findtext("minor_number"), int)
    return found


def reading(field):
    """One field of the telemetry, by UUID."""
    if field in TELEMETRY:
        found = query({field: TELEMETRY[field]})
    else:
        found = query({field: REMAPPED_ROWS[field]}, "remapped-rows", "gpu_uuid")
    return {uuid: card[field] for uuid, card in found.items()}


def mig_devices():
    """The index, profile and UUID of each card's devices, by the card's UUID."""
    found = {}
    for line in run("-L").splitlines():
        if card := re.match(r"GPU \d+: .*\(UUID: (\S+)\)", line):
            devices = found[card[1]] = []
        elif device := re.match(r"\s+MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", line):
            devices.append((int(device[2]), device[1], device[3]))
    return found


def processes():
    """The memory of each computing or drawing process, by card UUID and pid."""
    return {
        (uuid, int(process.findtext("pid"))): _read(
            process.findtext("used_memory").removesuffix(" MiB"), from_mib
        )
        for uuid, gpu in _full_report().items()
        for process in gpu.findall("processes/process_info")
    }


def query(properties, subject="gpu", key="uuid"):
    """Reads any table like PROPERTIES, afresh, and gives each card's values by UUID."""
    names = ",".join(name for name, _ in properties.values())
    lines = run(f"--query-{subject}={key},{names}", "--format=csv,noheader,nounits").splitlines()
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


def _full_report():
    report = ElementTree.fromstring(run("-q", "-x"))
    return {gpu.findtext("uuid"): gpu for gpu in report.findall("gpu")}


def _read(text, convert):
    """What it cannot tell is N/A, or a reason in brackets: [N/A], [Insufficient Permissions]."""
    return None if text == "N/A" or text.startswith("[") else convert(text)
