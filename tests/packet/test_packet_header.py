"""packet.h, from C and from C++, on this machine's archs and on NEON."""

import subprocess

import pytest
from support import OPS, ROOT

import mxshim
from mxshim import packet

LANES = {"plain": (1, 1), "sse2": (4, 2), "avx2": (8, 4), "avx512": (16, 8), "neon": (4, 2)}
STRICT = ["-Wall", "-Wextra", "-Werror", f"-I{mxshim.get_include()}"]
each_language = pytest.mark.parametrize("language", [("-xc", "-std=c99"), ("-xc++", "-std=c++11")])


def check(program, compiler, flags, archs, runner=()):
    subprocess.run([compiler, *STRICT, *flags, OPS / "packet_check.c", "-o", program], check=True)
    assert subprocess.check_output([*runner, program], text=True).splitlines() == [
        f"mxshim_f{bits}_{arch} {lanes}"
        for arch in archs
        for bits, lanes in zip((32, 64), LANES[arch], strict=True)
    ]


@each_language
@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_every_arch_of_this_machine(tmp_path, language, level):
    check(tmp_path / "check", "c++", [*language, level], packet.available_archs())


@pytest.mark.parametrize("flags", [["-std=c++14"], ["-std=c++20", "-fno-exceptions"]])
def test_later_standards(tmp_path, flags):
    check(tmp_path / "check", "c++", ["-xc++", *flags], packet.available_archs())


@pytest.mark.cross
@each_language
def test_neon_under_emulation(tmp_path, language):
    flags = [*language, "-O2", "-static"]
    check(tmp_path / "check", "aarch64-linux-gnu-g++", flags, ["plain", "neon"], ["qemu-aarch64"])


@pytest.mark.cross
def test_the_evaluator_compiles_to_neon():
    source = ROOT / "csrc" / "simd" / "evaluate.c"
    command = ["aarch64-linux-gnu-gcc", *STRICT, f"-I{ROOT}/csrc", "-O1", "-S", "-o-", source]
    assert "fsqrt\tv" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_a_helper_that_is_not_marked_with_the_arch(tmp_path, level):
    arch = packet.available_archs()[-1]
    (source := tmp_path / "helper.cc").write_text(f"""
#include "mxshim/packet.h"
using P = mxshim::Packet<float, mxshim::k{arch.upper()}>;
__attribute__((noinline)) P square(P p) {{ return p * p; }}
MXSHIM_TARGET_{arch} float sum(float x) {{ return square(P::Fill(x)).Sum(); }}
int main(int count, char **) {{ return sum(count + 1); }}
""")
    subprocess.run(["c++", *STRICT, level, source, "-o", tmp_path / "helper"], check=True)
    assert subprocess.run(tmp_path / "helper").returncode == 4 * LANES[arch][0]
