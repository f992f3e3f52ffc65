"""Builds mxshim's two extension modules; pyproject.toml names `BuildExt`."""

import re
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
SOURCE_FOLDERS = {
    "mxshim._native": ["core", "host", "provider", "packed"],
    "mxshim._fastcall": ["python", "simd"],
}
# In dependency order, as cffi reads declarations top to bottom.
CFFI_HEADERS = [
    "include/mxshim/value.h",
    "include/mxshim/op_abi.h",
    "include/mxshim/packed.h",
    "core/status.h",
    "core/owner.h",
    "core/gate.h",
    "host/host.h",
    "provider/provider.h",
    "packed/runtime.h",
    "simd/program.h",
]
STANDARDS = {".c": "-std=gnu11", ".cc": "-std=gnu++17"}
FLAGS = ["-O2", "-fvisibility=hidden", "-fno-plt", "-fexceptions", "-Wall", "-Wextra"]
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


class BuildExt(build_ext):
    def get_source_files(self) -> list[str]:
        return ["build.py", *(str(path) for path in sorted(CSRC.rglob("*")) if path.is_file())]

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("mxshim._native")).parent
        self.copy_tree(str(PUBLIC_HEADERS), str(package / "include" / "mxshim"))
        self.copy_tree(str(CSRC / "sdk"), str(package / "builder" / "entry_points"))

    def build_extension(self, ext: Extension) -> None:
        sources = [path for name in SOURCE_FOLDERS[ext.name] for path in (CSRC / name).rglob("*")]
        if ext.name == "mxshim._native":
            sources.append(Path(self.build_temp) / "_native.c")
            write_cffi_module(sources[-1])
        objects = []
        for suffix, standard in STANDARDS.items():
            objects += self.compiler.compile(
                sorted(str(path) for path in sources if path.suffix == suffix),
                output_dir=self.build_temp,
                include_dirs=[str(CSRC), str(CSRC / "include")],
                extra_postargs=[standard, *FLAGS, "-isystem", numpy.get_include()],
            )
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["dl", "m", "pthread"],
            target_lang="c++",
        )
