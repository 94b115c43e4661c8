"""`python -m tests.bench [NAME...]` prints the figures of docs/benchmarks.md.

Each module in subjects/ has a `figures(agents)` that yields its rows. A missed target is a row
like any other; only a measurement that went wrong fails the run.
"""

import argparse
import compileall
import importlib
import os
import platform
import re
import tempfile
from pathlib import Path

import gpunode
from tests.bench.figure import HEADER
from tests.support.agent import Agents

SUBJECTS = sorted(path.stem for path in Path(__file__).with_name("subjects").glob("*.py"))


def main():
    names = chosen_subjects()
    # pip compiles what it installs, whereas a checkout may have no bytecode.
    compileall.compile_dir(Path(gpunode.__file__).parent, quiet=1)
    print(describe_machine())
    print("The GPUs are simulated (h100x8), so no figure includes a real driver's cost.\n")
    print(HEADER)
    for name in names:
        subject = importlib.import_module(f"tests.bench.subjects.{name}")
        with tempfile.TemporaryDirectory() as folder, Agents(Path(folder)) as agents:
            for figure in subject.figures(agents):
                print(figure.row(), flush=True)


def chosen_subjects():
    parser = argparse.ArgumentParser(prog="python -m tests.bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SUBJECTS))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in SUBJECTS]:
        parser.error(f"no subject is called {unknown[0]}; choose from {', '.join(SUBJECTS)}")
    return names or SUBJECTS


def describe_machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}; load {os.getloadavg()[0]:.1f} at the start."
    )


if __name__ == "__main__":
    main()
