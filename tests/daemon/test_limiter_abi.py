"""The limiter is built without NVIDIA's header, and must load in old images."""

import re
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from tests.support.agent import REPOSITORY
from tests.support.cuda import TOOLKIT

LIMITER = REPOSITORY / "native/limiter"
TYPES = (LIMITER / "cuda_types.h").read_text()
# With this, cuda.h declares every version of each call under its own name.
NVIDIA = '#define __CUDA_API_VERSION_INTERNAL\n#include "cuda.h"\n'


def compile_c(source, *options):
    command = ["cc", "-x", "c", "-", f"-I{TOOLKIT}/include", f"-I{LIMITER}", *options]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_every_signature_is_nvidias():
    check = """
        #define HOOK(name, ...) \\
            _Static_assert(__builtin_types_compatible_p(__typeof__(name), CUresult(__VA_ARGS__)), \\
                           #name);
        #define USE HOOK
        #include "calls.def"
    """
    compile_c(NVIDIA + check, "-fsyntax-only")


def test_every_constant_and_offset_is_nvidias(tmp_path):
    facts = re.findall(r"\b(CU(?:DA)?_\w+)(?: =| \(\()", TYPES)
    for body, name in re.findall(r"typedef struct \{(.*?)\n\} (\w+);", TYPES, re.S):
        fields = re.findall(
            r"(\w+)(?:\[\d+\])?[,;]", re.sub(r"struct \{.*?\}", "", body, flags=re.S)
        )
        facts += [f"offsetof({name}, {it})" for it in fields if it not in ("unused", "rest")]
    facts += ["sizeof(CUDA_LAUNCH_PARAMS)", "offsetof(CUgraphNodeParams, free.dptr)"]
    assert {"CU_STREAM_LEGACY", "offsetof(CUlaunchConfig, hStream)"} < set(facts)
    prints = "".join(f'printf("{fact} %zu\\n", (size_t){fact});' for fact in facts)

    def values(header):
        compile_c(f"{header}#include <stdio.h>\nint main() {{ {prints} }}", "-o", tmp_path / "it")
        return subprocess.check_output(tmp_path / "it", text=True).splitlines()

    assert values('#include "cuda_types.h"\n') == values(f"#include <stddef.h>\n{NVIDIA}")


@pytest.mark.parametrize("library", ["libcuda", "libnvidia-ml"])
def test_it_needs_glibc_2_17_at_most(library):
    with (REPOSITORY / f"agent/gpunode/_native/limiter-{library}.so").open("rb") as file:
        needs = ELFFile(file).get_section_by_name(".gnu.version_r").iter_versions()
        names = {version.name for _, versions in needs for version in versions}
    assert max(tuple(map(int, name.removeprefix("GLIBC_").split("."))) for name in names) <= (2, 17)
