"""Looks at processes through /proc."""

from pathlib import Path


def _stat(pid):
    """The fields after the name: the state, the parent and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_running(pid):
    return (fields := _stat(pid)) is not None and fields[0] != "Z"


def is_stopped(pid):
    return (fields := _stat(pid)) is not None and fields[0] == "T"


def children(pid):
    everyone = [int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()]
    return [child for child in everyone if (fields := _stat(child)) and int(fields[1]) == pid]
