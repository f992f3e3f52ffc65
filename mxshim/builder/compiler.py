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
from mxshim.builder.versions import ABIS, NEWEST
from mxshim.errors import BuildError
from mxshim.faults import KNOWN_ABIS

StrPath = str | os.PathLike[str]

# Naming `initialize` makes its absence a link error. C++ symbols stay local because the loader
# merges the statics of inline functions across libraries, even under RTLD_LOCAL, and a rebuilt
# library would inherit the old one's.
_EXPORTS = "{ global: initialize; *; local: _Z*; };\n"
_FLAGS = ("-fPIC", "-fno-plt", "-fno-semantic-interposition", "-pthread")
_ENTRY_POINTS = Path(__file__).with_name("entry_points")
# The user's warning flags are not meant for MXNet's source, or for ours.
_SDK_FLAGS = ("-w",)
# frame.h and decimals.h, among the entry points, say why they need these.
_ENTRY_POINT_LINK = ("-znodelete", "--wrap=strtof", "--wrap=strtod")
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
        raise ValueError(f"abi={abi!r} is unknown; mxshim knows {KNOWN_ABIS}")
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
        options = ["--no-undefined", "--no-undefined-version"]
        options.append(f"--version-script={scratch / 'exports.map'}")
        listed = [file for file in files if file.name == "lib_api.cc"]
        # An edited lib_api.cc may have edited entry points, so it is linked as it is.
        if sdk.source and all(file.read_bytes() == sdk.source.read_bytes() for file in listed):
            files = [file for file in files if file not in listed]
            files.append(_sdk_object(sdk, sdk.source, compiler, command, extra, scratch))
            options += _ENTRY_POINT_LINK
        link = ["-shared", *compiler.linker_flags(options)]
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
    """Compile lib_api.cc with our entry points, once for each set of options, as it is slow."""
    ours = _ENTRY_POINTS / "entry_points.cc"
    version = _run([*compiler.command, "--version"], source)
    recipe = (compiler.command, version, os.uname().machine, _FLAGS, _SDK_FLAGS, extra)
    inputs = [sdk.header, source, ours, *sorted(_ENTRY_POINTS.glob("*.h"))]
    digest = hashlib.sha256(repr(recipe).encode() + b"".join(map(Path.read_bytes, inputs)))
    cached = sdks.cache_directory() / "objects" / f"{digest.hexdigest()[:32]}.o"
    if cached.is_file():
        return cached
    fresh = scratch / "lib_api.o"
    # entry_points.cc includes this copy, under a name that no folder of the user's can shadow.
    (scratch / "mxshim_sdk_source.cc").write_bytes(b'#line 1 "lib_api.cc"\n' + source.read_bytes())
    _run(
        [*command, *compiler.host_flags(_SDK_FLAGS), "-c", str(ours), "-o", str(fresh), *extra],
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
