import subprocess
import sys

PROGRAM = """
import re, sys, threading
from pathlib import Path
from gpunode.host import libc

def resident():
    return int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def work():
    everyone.wait()
    for _ in range(2):
        block = b"x" * size
        del block
    everyone.wait()

if sys.argv[1] == "small":
    libc.keep_heap_small()
everyone, size, before = threading.Barrier(6), 2 << 20, resident()
threads = [threading.Thread(target=work) for _ in range(everyone.parties)]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
print((resident() - before) // 1024)
"""


def mebibytes_kept(heap):
    return int(subprocess.check_output([sys.executable, "-c", PROGRAM, heap], env={}))


def test_threads_keep_none_of_the_large_blocks_that_they_freed():
    assert mebibytes_kept("small") < 2 < mebibytes_kept("default")
