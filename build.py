"""Builds libmxshim and the two extension modules; pyproject.toml names `BuildExt`."""

import os
import re
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    # In this directory `python -m build` finds this file instead of the build frontend.
    sys.exit("This is mxshim's build hook. To make a wheel and an sdist, run `pyproject-build`.")

import cffi
import numpy
from setuptools import Extension
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
PUBLIC_HEADERS = CSRC / "include" / "mxshim"
LIBRARY = "libmxshim.so"
LIBRARY_FOLDERS = ["core", "host", "packed"]
# The provider exports names such as `initialize`, which a C program must not get from libmxshim.
MODULE_FOLDERS = {"mxshim._native": ["provider"], "mxshim._fastcall": ["python", "simd"]}
# In dependency order, as cffi reads declarations top to bottom.
CFFI_HEADERS = [
    "include/mxshim/value.h",
    "include/mxshim/owner.h",
    "include/mxshim/host.h",
    "include/mxshim/op_abi.h",
    "include/mxshim/packed.h",
    "core/fault.h",
    "core/owner.h",
    "core/gate.h",
    "host/internal.h",
    "provider/provider.h",
    "packed/runtime.h",
    "python/ops/statuses.h",
    "simd/program.h",
]
# A small call crosses several files, and copies many lists too short to be worth a call to libc.
GCC_FLAGS = ["-flto", "-flto-partition=one", "-fno-tree-loop-distribute-patterns"]
# Some Pythons of conda-forge's ask for fat objects, with which all is compiled twice.
GCC_FLAGS += ["-fno-fat-lto-objects"]
# GCC's search for common expressions gains nothing across computed gotos, and doubles this file's
# time. Without link-time optimization, which it has no use for, a compiler cache can keep it.
EVALUATOR, EVALUATOR_GCC_FLAGS = CSRC / "simd" / "evaluate.c", ["-fno-gcse", "-fno-lto"]
STANDARDS = {".c": "-std=gnu11", ".cc": "-std=gnu++17"}
FLAGS = ["-O2", "-fno-plt", "-fno-semantic-interposition", "-fexceptions", "-Wall", "-Wextra"]
# Kernels must round exactly as NumPy does, whatever CFLAGS says.
FLAGS += ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]


def write_cffi_module(target: Path) -> None:
    """Generate the binding from the regions of the real headers that are marked `cdef`."""
    ffi = cffi.FFI()
    for header in CFFI_HEADERS:
        text = (CSRC / header).read_text(encoding="utf-8")
        for region in re.findall(r"/\* cdef \*/(.*?)/\* end cdef \*/", text, re.DOTALL):
            ffi.cdef(region.replace("MXSHIM_IN_PYTHON", 'extern "Python+C"'))
    ffi.set_source("mxshim._native", "".join(f'#include "{name}"\n' for name in CFFI_HEADERS))
    target.parent.mkdir(parents=True, exist_ok=True)
    ffi.emit_c_code(str(target))


def sources_in(folders: list[str]) -> list[Path]:
    return [path for folder in folders for path in (CSRC / folder).rglob("*")]


class BuildExt(build_ext):
    def get_source_files(self) -> list[str]:
        return ["build.py", *(str(path) for path in sorted(CSRC.rglob("*")) if path.is_file())]

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("mxshim._native")).parent
        self.copy_tree(str(PUBLIC_HEADERS), str(package / "include" / "mxshim"))
        self.copy_tree(str(CSRC / "sdk"), str(package / "builder" / "entry_points"))
        self.copy_file(str(Path(self.build_temp, LIBRARY)), str(package))

    def build_extensions(self) -> None:
        macros = subprocess.run(
            [*self.compiler.compiler, "-dM", "-E", "-xc", os.devnull],
            capture_output=True,
            text=True,
        ).stdout
        self.flags = FLAGS if "__clang__" in macros else FLAGS + GCC_FLAGS
        exports = f"-Wl,--version-script={CSRC / 'exports.map'}"
        self._build(
            sources_in(LIBRARY_FOLDERS),
            str(Path(self.build_temp, LIBRARY)),
            [],
            [f"-Wl,-soname,{LIBRARY}", "-Wl,-Bsymbolic", exports],
        )
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        sources = sources_in(MODULE_FOLDERS[ext.name])
        if ext.name == "mxshim._native":
            sources.append(Path(self.build_temp) / "_native.c")
            write_cffi_module(sources[-1])
        link = [str(Path(self.build_temp, LIBRARY)), "-Wl,-rpath,$ORIGIN"]
        self._build(sources, self.get_ext_fullpath(ext.name), ["-fvisibility=hidden"], link)

    def _build(self, sources: list[Path], target: str, flags: list[str], link: list[str]) -> None:
        objects = []
        for path in sorted(each for each in sources if each.suffix in STANDARDS):
            own = [STANDARDS[path.suffix], *self.flags, *flags]
            if path == EVALUATOR and self.flags is not FLAGS:
                own += EVALUATOR_GCC_FLAGS
            if path.is_relative_to(CSRC / "python"):
                # Python's feature macros must come before every system header, or they clash.
                own += ["-include", "pyconfig.h"]
            objects += self.compiler.compile(
                [str(path)],
                output_dir=self.build_temp,
                include_dirs=[str(CSRC), str(CSRC / "include")],
                extra_postargs=[*own, "-isystem", numpy.get_include()],
            )
        self.compiler.link_shared_object(
            objects,
            target,
            libraries=["dl", "m", "pthread"],
            extra_postargs=[*self.flags, *link],
            target_lang="c++",
        )
