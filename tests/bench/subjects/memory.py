"""The memory of all the agent's processes, once it has sampled again and been scraped.

PSS divides a page among all who map it, so every other Python process, this one included, lowers
the agent's. The second figure is free of that: it is the PSS with nobody else to share with.
"""

import mmap
import re
import struct
from pathlib import Path

from tests.bench.figure import Figure
from tests.support.processes import children
from tests.support.waiting import until

MIB = 2**20
TARGET_MIB = 85

_ENTRY = struct.Struct("Q")  # one for each page in /proc/PID/pagemap
_PRESENT = 1 << 63
_FILE_BACKED = 1 << 61


def figures(agents):
    agent = agents.start(base={})
    # Scrapes are counted only in the rendering of a later sample.
    until(lambda: agent.metric("gpunode_http_requests_total", route="GET /metrics"))
    pids = family(agent.process.pid)
    pss = sum(pss_bytes(pid) for pid in pids)
    alone = resident_bytes(pids)
    name = f"Memory of all {len(pids)} processes"
    yield Figure(f"{name}, PSS", pss / MIB, "MiB", at_most=TARGET_MIB)
    yield Figure(f"{name}, shared pages counted in full", alone / MIB, "MiB", at_most=TARGET_MIB)


def family(pid):
    return [pid, *(member for child in children(pid) for member in family(child))]


def pss_bytes(pid):
    totals = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.search(r"^Pss: +(\d+) kB", totals, re.MULTILINE)[1]) * 1024


def resident_bytes(pids):
    return len({page for pid in pids for page in resident_pages(pid)}) * mmap.PAGESIZE


def resident_pages(pid):
    """Yields a name for each page. A page of a file has the same name in every process."""
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for mapping in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, device, inode, *_ = mapping.split()
            first, end = (int(address, 16) // mmap.PAGESIZE for address in span.split("-"))
            first_in_file = int(offset, 16) // mmap.PAGESIZE
            pagemap.seek(first * _ENTRY.size)
            entries = pagemap.read((end - first) * _ENTRY.size)
            for n, (entry,) in enumerate(_ENTRY.iter_unpack(entries)):
                if entry & _PRESENT and entry & _FILE_BACKED:
                    yield device, inode, first_in_file + n
                elif entry & _PRESENT:
                    yield pid, first + n
