"""Libraries that fail, throw or answer nonsense."""

import re

import pytest
from support import f32, run_python

import mxshim

X = f32(1, 2)
PHASES = ["parseAttrs", "mutateInputs", "inferSType", "inferType", "inferShape", "forward"]
CAUSES = {
    "std": "threw std::invalid_argument: bad value",
    "int": "threw int: 42",
    "text": "threw char const*: plain text",
    "struct": "threw Oddity",
    "fail": "the library gave no message",
}


@pytest.mark.parametrize("how", CAUSES)
@pytest.mark.parametrize(
    ("name", "at"),
    [("stateless", at) for at in [*PHASES, "backward"]]
    + [("stateful", at) for at in ["state creation", "forward", "backward"]],
)
def test_any_failure_in_any_phase(faulty, name, at, how):
    op = faulty.ops[name]
    message = rf"^{name}\(float32\[2\], .*\) failed in {at}: .*{re.escape(CAUSES[how])}$"
    with pytest.raises(mxshim.OpError, match=message):
        op.vjp(X, at=at, how=how)[1](X)
    if at != "backward":
        for _ in range(2):
            with pytest.raises(mxshim.OpError, match=message):
                op(X, at=at, how=how)
    assert op(X).shape == (2,)


def test_only_this_calls_messages_are_reported(faulty):
    for how in ("fail", "int"):
        faulty.stateless(X, at="forward", how="succeed", say="harmless")
        with pytest.raises(mxshim.OpError) as caught:
            faulty.stateless(X, at="forward", how=how, say=f"about {how}")
        assert re.findall(r"faulty.cc\[\d+\]: (.*)", str(caught.value)) == [f"about {how}"]


def test_failure_without_a_message_list(library_path):
    old = mxshim.load(library_path("faulty", abi=7))
    with pytest.raises(mxshim.OpError, match=r"stateless\(float32\[2\].*gave no message"):
        old.stateless(X, at="forward", how="fail")


def test_a_missing_attribute(lib):
    with pytest.raises(mxshim.OpError, match=r"scale.*std::out_of_range"):
        lib.scale(X)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"no_arity": 1}, "parseAttrs gave -1 inputs"),
        ({"outputs": 10**9}, "1000000000 outputs"),
        ({"dtype": -1}, "output 0 no dtype"),
        ({"dtype": 7}, "output 0 unknown dtype 7"),
        ({"ndim": 33}, "more than 32 dimensions"),
        ({"ndim": 4, "dim": 2**31}, "inferShape gave output 0 the shape"),
        ({"storage": 2}, "so it cannot be CSR"),
        ({"storage": 3}, "output 0 unknown storage 3"),
        ({"gpu_bytes": 1}, "called alloc_gpu"),
        ({"sparse": 1}, "called alloc_sparse"),
        ({"no_state": 1}, "gave no state"),
    ],
)
def test_nonsense_answers(faulty, attrs, message):
    with pytest.raises(mxshim.OpError, match=f"^stateful.*{message}"):
        faulty.stateful(X, **attrs)


@pytest.mark.parametrize("index", [-1, 2])
def test_mutate_index_out_of_range(lib, index):
    with pytest.raises(mxshim.OpError, match=f"add_in_place: .*index {index}, which is out of"):
        lib.add_in_place(f32(1), f32(1), index=index)


def test_operators_that_cannot_run(lib, faulty):
    with pytest.raises(mxshim.OpError, match=r"gpu_only has no CPU kernel.*gpu"):
        lib.gpu_only(X)
    with pytest.raises(mxshim.OpError, match="no_inference lacks one of parseAttrs"):
        faulty.no_inference(X)
    for call in (lib.fused, lib.fused.create_state, lib.fold, lib.partitioners["fuser"]):
        with pytest.raises(mxshim.OpError, match="needs an MXNet graph"):
            call(X)


def test_negative_workspace(lib):
    with pytest.raises(mxshim.OpError, match=r"reverse.*workspace of -8 bytes"):
        lib.reverse(X, bytes=-8)


def test_workspace_that_cannot_be_had(library_path):
    code = """
        import resource, mxshim
        lib = mxshim.load(sys.argv[1])
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, -1))
        try:
            lib.reverse([1, 2], bytes=2**31 - 1)
        except MemoryError as error:
            print(isinstance(error, mxshim.OpError), error)
        print(lib.reverse([1, 2]))
    """
    lines = run_python(code, library_path()).stdout.splitlines()
    assert re.match(r"True reverse.*no memory for a workspace of 2147483647 bytes", lines[0])
    assert lines[1] == "[2. 1.]"
