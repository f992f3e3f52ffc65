import functools
import gc
import resource
import shutil
import signal
import sys
from pathlib import Path

import hypothesis
import pytest
from environments import OLD_NUMPY, THIS_PYTHON, install, old_python, run
from support import OPS, ROOT, build_cached, build_functions, compile_plain, locked

import mxshim
from mxshim.builder import sdk
from mxshim.builder.versions import ABIS

# pytest puts this file's folder on sys.path, where its subfolders torch, jax and cuda would pass
# for namespace packages.
sys.path[:] = [each for each in sys.path if Path(each).resolve() != Path(__file__).resolve().parent]

QUICK = ("-O0",)

# The same examples on every run, and no verdict that depends on the machine's load.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--list-skips", type=Path, metavar="FILE", help="write what was skipped, for `pytest @FILE`"
    )


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skips"):
        skipped = terminalreporter.stats.get("skipped", [])
        path.write_text("".join(f"{report.nodeid}\n" for report in skipped))


@pytest.fixture(scope="session")
def library_path(pytestconfig):
    """Gives the path of a library from tests/support/ops, built for an ABI."""
    cache = pytestconfig.cache

    def abi_10_sdk():
        # No wheel has this SDK. It is ABI 11's with another number and one export fewer.
        real, folder = sdk.fetch(ABIS[11]), cache.mkdir("sdk-abi-10")
        header = real.header.read_text().replace("LIBRARY_VERSION 11", "LIBRARY_VERSION 10")
        with locked(folder):
            if not (folder / real.source.name).exists():
                (folder / "lib_api.h").write_text(header)
                shutil.copy(real.source, folder)
        return folder

    @functools.cache
    def path(name="sound", abi=11, flags=()):
        options = {"abi": abi, "flags": QUICK + flags}
        if abi == 10:
            options["sdk"] = abi_10_sdk()
            options["flags"] += ("-D_opCallDestroyOpState=absent_from_abi_10",)
        return build_cached(cache, OPS / f"{name}.cc", **options)

    return path


@pytest.fixture
def lib(library_path):
    return mxshim.load(library_path(), any_dtype=True)  # Its `same` copies any dtype.


@pytest.fixture(params=sorted(ABIS), ids="abi{}".format)
def any_abi(request, library_path):
    return mxshim.load(library_path(abi=request.param))


@pytest.fixture
def faulty(library_path):
    return mxshim.load(library_path("faulty"), any_dtype=True)


@pytest.fixture(scope="session")
def functions_path(tmp_path_factory):
    """The packed functions. A process can load only one copy, as each registers a type code."""
    return build_functions(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def libraries(library_path, functions_path):
    """The paths of the libraries that the groups in support/paths.py load."""
    names = ("sound", "faulty", "sparse", "pretend_gpu")
    operators = {name: str(library_path(name)) for name in names}
    return {**operators, "functions": str(functions_path)}


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    return compile_plain(tmp_path_factory.mktemp("bare") / "libbare.so", OPS / "bare.cc")


@pytest.fixture
def collections_on_request():
    """The collector runs only when called, and is quick as it skips all older objects."""
    gc.collect()
    gc.disable()
    gc.freeze()
    yield
    gc.unfreeze()
    gc.enable()


@pytest.fixture
def capped(library_path):
    """Allows a test 1 GiB more memory, and processor time that the machine's load cannot use up."""

    def allow(seconds):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)

    library_path()  # a compiler would inherit the cap
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30, limits[1]))
    signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("out of processor time"))
    allow(seconds=30)
    yield allow
    allow(seconds=0)
    resource.setrlimit(resource.RLIMIT_AS, limits)


def gained_since(before):
    return {kind: count for kind, count in mxshim.live_objects().items() if count > before[kind]}


@pytest.fixture(autouse=True)
def nothing_left_alive():
    before = mxshim.live_objects()
    yield
    if gained_since(before):
        gc.collect()  # a caught exception's traceback may hold a state in a cycle
    assert not gained_since(before)


def python_with_mxnet(cache, version):
    """An interpreter that has this MXNet, the NumPy that it needs, and cffi for mxshim."""
    python_version, python = old_python()
    folder = cache.mkdir(f"mxnet-{version}-on-{python_version}")
    with locked(folder):
        if not (folder / "ready").exists():
            install(python, folder / "venv", f"mxnet=={version}", OLD_NUMPY, "cffi")
            (folder / "ready").touch()
    return folder / "venv" / "bin" / "python"


@pytest.fixture(scope="session")
def mxnet_python(pytestconfig):
    return python_with_mxnet(pytestconfig.cache, "1.9.1")


@pytest.fixture(scope="session")
def mxnet_2_python(pytestconfig):
    return python_with_mxnet(pytestconfig.cache, "2.0.0b1")


@pytest.fixture(scope="session")
def mxnet_python_with_mxshim(mxnet_python, tmp_path_factory):
    """The same interpreter, with the checkout's mxshim installed beside MXNet."""
    folder = tmp_path_factory.mktemp("site")
    if old_python()[0] == THIS_PYTHON:
        (folder / "mxshim").symlink_to(Path(mxshim.__file__).parent)
    else:
        sources = tmp_path_factory.mktemp("sources")  # pip would build in the checkout itself
        for name in ("csrc", "mxshim"):
            shutil.copytree(ROOT / name, sources / name)
        for name in ("build.py", "pyproject.toml", "LICENSE", "README.md"):
            shutil.copy(ROOT / name, sources)
        run(mxnet_python, "-m", "pip", "install", "--no-deps", "--target", folder, sources)
    (site,) = mxnet_python.parents[1].glob("lib/*/site-packages")
    (site / "mxshim.pth").write_text(str(folder))
    return mxnet_python
