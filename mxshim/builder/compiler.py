"""`build`: compiling an operator's source against MXNet's SDK."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from mxshim.abi import get_include
from mxshim.builder import sdk as sdks
from mxshim.builder.toolchain import Nvcc, Toolchain, advice
from mxshim.builder.versions import ABIS, KNOWN, NEWEST
from mxshim.errors import BuildError

StrPath = str | os.PathLike[str]

# Naming `initialize` makes its absence a link error. C++ symbols stay local because the loader
# merges the statics of inline functions across libraries, even under RTLD_LOCAL, and a rebuilt
# library would inherit the old one's.
_EXPORTS = "{ global: initialize; *; local: _Z*; };\n"
_FLAGS = ("-fPIC", "-fno-plt", "-fno-semantic-interposition", "-pthread")
# Half of a small call goes to lib_api.cc's constructors, which inlining makes cheaper.
_SDK_FLAGS = ("-finline-limit=2000", "-w")
_SOURCE_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu"}


def build(
    sources: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    abi: int | None = None,
    sdk: StrPath | None = None,
    flags: str | Iterable[str] = (),
) -> Path:
    """Compile `sources` into the operator library `output`, and return its absolute path.

    The compiler is `$CXX`, or else `c++`. With a .cu source it is `$NVCC`, or else `nvcc`. A failed
    build leaves `output` as it was.

    Args:
        sources: C++ and CUDA files that include MXNet's lib_api.h. lib_api.cc is linked in for you.
        output: The library to write.
        abi: 7, 10 or 11. By default that of `sdk`, or else 11.
        sdk: An unpacked MXNet wheel or source tree. By default pip fetches the SDK, once, into
            the user's cache.
        flags: More arguments for the compiler, such as `["-march=native", "-lz"]`.
    """
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    files = [Path(source).absolute() for source in listed]
    target = Path(output).absolute()
    extra = shlex.split(flags) if isinstance(flags, str) else list(flags)
    if abi is not None and abi not in ABIS:
        raise ValueError(f"abi={abi!r} is unknown; mxshim knows {KNOWN}")
    _check_paths(files, target)
    try:
        _build(files, target, _choose_sdk(abi, sdk), extra)
    except OSError as error:
        raise BuildError(f"cannot build {target}: {error}") from error
    return target


def _check_paths(files: list[Path], target: Path) -> None:
    if not files:
        raise ValueError(f"cannot build {target}: there are no sources")
    for file in files:
        if not file.is_file():
            raise BuildError(f"cannot build {target}: there is no source file {file}")
    if target.suffix in _SOURCE_SUFFIXES or target.resolve() in map(Path.resolve, files):
        raise ValueError(f"the output {target} would overwrite a source file; name a .so")


def _choose_sdk(abi: int | None, directory: StrPath | None) -> sdks.Sdk:
    if directory is None:
        return sdks.fetch(NEWEST if abi is None else ABIS[abi])
    sdk = sdks.find(Path(directory).absolute())
    if abi not in (None, sdk.abi.number):
        raise BuildError(f"the SDK in {directory} is of ABI {sdk.abi.number}, not {abi}")
    return sdk


def _build(files: list[Path], target: Path, sdk: sdks.Sdk, extra: list[str]) -> None:
    cuda = any(file.suffix == ".cu" for file in files)
    compiler = Nvcc([*files, target]) if cuda else Toolchain()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so that the final rename is atomic.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".mxshim-") as name:
        scratch = Path(name)
        # Sources spell it both ways: "lib_api.h" and "mxnet/lib_api.h".
        (scratch / "mxnet").mkdir()
        shutil.copyfile(sdk.header, scratch / "mxnet" / "lib_api.h")
        (scratch / "exports.map").write_text(_EXPORTS)
        includes = [scratch, scratch / "mxnet", get_include()]
        command = [*compiler.command, "-O3", *compiler.host_flags(_FLAGS)]
        command += [part for folder in includes for part in ("-isystem", str(folder))]
        if sdk.source and all(file.name != "lib_api.cc" for file in files):
            files = [*files, _sdk_object(sdk, sdk.source, compiler, command, extra, scratch)]
        checks = ["--no-undefined", "--no-undefined-version"]
        link = [
            "-shared",
            *compiler.linker_flags([*checks, f"--version-script={scratch / 'exports.map'}"]),
        ]
        _run([*command, *map(str, files), *link, "-o", str(scratch / "library"), *extra], target)
        os.replace(scratch / "library", target)


def _sdk_object(
    sdk: sdks.Sdk,
    source: Path,
    compiler: Toolchain,
    command: list[str],
    extra: list[str],
    scratch: Path,
) -> Path:
    """Compile lib_api.cc, which takes longer than most operators, once for each set of options."""
    version = _run([*compiler.command, "--version"], source)
    recipe = (compiler.command, version, os.uname().machine, _FLAGS, _SDK_FLAGS, extra)
    digest = hashlib.sha256(repr(recipe).encode() + sdk.header.read_bytes() + source.read_bytes())
    cached = sdks.cache_directory() / "objects" / f"{digest.hexdigest()[:32]}.o"
    if cached.is_file():
        return cached
    fresh = scratch / "lib_api.o"
    _run(
        [*command, *compiler.host_flags(_SDK_FLAGS), "-c", str(source), "-o", str(fresh), *extra],
        source,
    )
    with contextlib.suppress(OSError):  # a build with its own SDK needs no writable cache
        cached.parent.mkdir(parents=True, exist_ok=True)
        os.replace(shutil.copyfile(fresh, cached.with_suffix(scratch.name)), cached)
    return fresh


def _run(command: list[str], subject: Path) -> str:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise BuildError(
            f"cannot build {subject}: {command[0]} failed{advice(done.stdout)}", done.stdout
        )
    return done.stdout
