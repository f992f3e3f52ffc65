"""`check` catches each planted fault, and says where it is."""

import numpy as np
import pytest

import mxshim
from mxshim.testing.checking import examine
from mxshim.testing.loading import OpInFile

FIVE = mxshim.TensorSpec(5)  # 20 bytes, so that alignment leaves room after it
SLOW = pytest.mark.slow


@pytest.fixture
def check(library_path):
    def check(op, *inputs, abi=11, timeout=60, **attrs):
        path = str(library_path("planted", abi))
        return examine(OpInFile(path, op), inputs or [FIVE], attrs, timeout=timeout)

    return check


def only_finding(report):
    assert len(report.findings) == 1, report
    assert not report.sound and report.findings[0].kind not in report.ruled_out
    return report.findings[0]


# The attributes, the kind of finding, and part of its detail. {out} and {in} name buffers.
FAULTS = {
    "write": ({"fault": "write"}, "overrun", "writes 4 bytes past the end of {out}"),
    "read": ({"fault": "read", "buffer": "input"}, "overrun", "reads past the end of {in}"),
    "underrun": (
        {"fault": "write", "buffer": "workspace", "offset": -1},
        "overrun",
        "writes 4 bytes before the start of workspace 0",
    ),
    "skip": ({"fault": "skip_last"}, "unwritten", "{out} is not written in 1 of 5 elements"),
    "add": ({"fault": "add"}, "unwritten", "{out} is accumulated into, in 5 of 5"),
    "mutate": ({"fault": "mutate"}, "mutation", "changes {in} without"),
    "stale": ({"fault": "stale_workspace"}, "workspace", "{out} depends on what a workspace"),
    "count": ({"fault": "count"}, "varies", "{out} differs"),
    "align": ({"alignment": 64, "fault": "round_down"}, "alignment", "needs 64-byte"),
    "leak": ({"fault": "leak"}, "leak", "bytes each time"),
    "segfault": ({"fault": "segfault"}, "crash", "SIGSEGV"),
}
PLACES = [
    ("stateless", "forward"),
    ("stateless", "backward"),
    ("stateful", "forward"),
    ("stateful", "backward"),
    ("stateful", "second forward"),
]


@pytest.mark.parametrize(
    ("fault", "op", "phase"),
    [
        # The quick tests take each fault to one place, in turn.
        pytest.param(fault, *place, marks=() if column == row % len(PLACES) else SLOW)
        for row, fault in enumerate(FAULTS)
        for column, place in enumerate(PLACES)
    ],
)
def test_a_fault_in_a_kernel(check, fault, op, phase):
    attrs, kind, detail = FAULTS[fault]
    names = ("gradient 0", "output gradient 0") if phase == "backward" else ("output 0", "input 0")
    report = check(op, at=phase, **attrs)
    (finding,) = [each for each in report.findings if each.kind == kind]
    assert detail.format(**dict(zip(("out", "in"), names, strict=True))) in finding.detail
    assert finding.phase == ("forward" if (fault, phase) == ("leak", "second forward") else phase)
    # A kernel that skips an element or changes its input may well have a wrong gradient too.
    assert {each.kind for each in report.findings} <= {kind, "gradient"}, report
    assert report.needs_zero_outputs is {"unwritten": True, "crash": None, "varies": None}.get(
        kind, False
    )


@SLOW
@pytest.mark.parametrize("buffer", ["input", "output", "workspace"])
@pytest.mark.parametrize("fault", ["read", "write"])
@pytest.mark.parametrize(("size", "offset"), [(5, 0), (5, -1), (1024, 0), (0, 0), (7, 3000)])
def test_each_end_of_each_buffer(check, buffer, fault, size, offset):
    report = check("stateless", mxshim.TensorSpec(size), fault=fault, buffer=buffer, offset=offset)
    detail, side = only_finding(report).detail, "start" if offset < 0 else "end"
    assert detail.startswith(fault) and detail.endswith(f"{side} of {buffer} 0")


@pytest.mark.parametrize(
    ("op", "attrs", "kind", "phase", "detail"),
    [
        (
            "stateless",
            {"alignment": 32, "traps": 1},
            "alignment",
            "forward",
            "32-byte alignment: killed by",
        ),
        ("stateful", {"fault": "fail", "at": "backward"}, "error", "backward", "planted failure"),
        *[
            pytest.param(*row, marks=SLOW)
            for row in [
                (
                    "stateful",
                    {"fault": "leak", "at": "state creation"},
                    "leak",
                    "destructor",
                    "states",
                ),
                (
                    "stateful",
                    {"fault": "exit", "at": "destructor"},
                    "crash",
                    "destructor",
                    "status 0",
                ),
                ("stateless", {"fault": "leak_pages"}, "leak", "forward", "calls"),
                ("stateless", {"fault": "hoard"}, "leak", "forward", "calls"),
                ("stateless", {"fault": "heap"}, "varies", "forward", "output 0"),
                ("stateless", {"fault": "scale_old"}, "unwritten", "forward", "accumulated"),
                ("stateless", {"fault": "nan", "at": "backward"}, "gradient", "backward", "nan"),
                ("stateless", {"fault": "abort", "at": "inference"}, "crash", "inference", "ABRT"),
                ("stateful", {"fault": "abort_at_exit"}, "crash", "exit", "SIGABRT"),
                (
                    "stateful",
                    {"fault": "fail", "at": "second forward"},
                    "error",
                    "second forward",
                    "planted failure",
                ),
            ]
        ],
    ],
)
def test_other_faults(check, op, attrs, kind, phase, detail):
    finding = only_finding(check(op, **attrs))
    assert (finding.kind, finding.phase) == (kind, phase) and detail in finding.detail


def test_a_hang(check):
    report = check("stateful", fault="hang", at="backward", timeout=1)
    assert (only_finding(report).kind, report.findings[0].phase) == ("hang", "backward")
    assert report.ruled_out == ()


@SLOW
def test_a_wild_access_is_blamed_on_its_buffer(check):
    overrun, crash = check("stateless", fault="write", buffer="input", offset=100_000).findings
    assert overrun.detail == "reaches over 64 KiB past the end of input 0" and crash.kind == "crash"


@SLOW
def test_a_kernel_may_need_16_byte_alignment_and_its_overread_still_shows(check):
    report = check("stateless", alignment=16, traps=1, fault="use", buffer="input")
    assert only_finding(report).detail == "reads past the end of input 0"
    assert "needs the 16-byte alignment" in report.notes[-1]


@SLOW
def test_one_wrong_gradient_at_the_end_of_a_large_input(check):
    report = check("stateful", mxshim.TensorSpec((50, 40)), fault="wrong_last", at="backward")
    assert "at [49, 39]" in only_finding(report).detail


@pytest.mark.parametrize(
    ("dtype", "error"),
    [("f4", 0.01), pytest.param("f8", 0.01, marks=SLOW), pytest.param("f2", 0.3, marks=SLOW)],
)
@pytest.mark.parametrize("f", ["relu", *[pytest.param(f, marks=SLOW) for f in ("tanh", "cube")]])
def test_a_gradient_that_is_slightly_wrong(check, f, dtype, error):
    report = check("map", mxshim.TensorSpec(12, dtype), f=f, error=error)
    assert only_finding(report).kind == "gradient"


@SLOW
def test_a_wrong_gradient_of_a_long_sum(check):
    report = check("max_sum", mxshim.TensorSpec(20_000), error=0.1)
    assert only_finding(report).kind == "gradient"


@SLOW
@pytest.mark.parametrize("abi", [7, 10])
def test_states_that_cannot_be_destroyed_are_no_finding(check, abi):
    report = check("stateful", abi=abi)
    assert report.sound and "cannot destroy a state" in report.notes[0]


@SLOW
def test_given_arrays_are_used_and_left_alone(check):
    x = np.arange(12, dtype=">f4").reshape(3, 4).T
    assert only_finding(check("stateless", x, fault="mutate")).kind == "mutation"
    assert x.T.ravel().tolist() == list(range(12))
