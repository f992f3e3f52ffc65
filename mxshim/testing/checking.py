"""`check_op`: the parent's side of a check."""

import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mxshim.host.attrs import pack
from mxshim.host.messages import describe_call
from mxshim.host.op import Op
from mxshim.sparse import storage_of
from mxshim.testing import dtypes, examiner, leaks
from mxshim.testing.inputs import require_seed, to_given
from mxshim.testing.loading import OpInFile, is_customop_file
from mxshim.testing.process import DEFAULT_TIMEOUT, Child, Progress
from mxshim.testing.report import ADVICE, Finding, Report


class CheckFailed(AssertionError):
    """`check_op` found something. The message is the table of its `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def check_op(
    op: Op,
    /,
    *inputs: Any,
    seed: int = 0,
    trials: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    allow: Collection[str] = (),
    **attributes: Any,
) -> Report:
    """Examine one call of `op` in a new process, and raise CheckFailed unless it is sound.

    Args:
        op: An operator of a library, or one in Python that can be imported.
        inputs: Arrays, or TensorSpecs to fill with random numbers.
        seed: For those numbers, the output gradients and the operator's own draws.
        trials: How many seeds to try, counting up.
        timeout: The seconds that any one call into the library may take.
        allow: The kinds of finding to report without failing, such as `["unwritten"]`.
        attributes: The operator's. `attrs=` carries names that clash with those above.
    """
    __tracebackhide__ = True  # for pytest
    if not isinstance(op, Op):
        raise TypeError(f"check_op takes an Op, such as lib.scale, not {type(op).__name__}")
    report = examine(op, inputs, attributes, seed=seed, trials=trials, timeout=timeout, allow=allow)
    if not report.sound:
        raise CheckFailed(report)
    return report


def examine(
    op: Op | OpInFile,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    *,
    seed: int = 0,
    trials: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    allow: Collection[str] = (),
    progress: Progress | None = None,
) -> Report:
    """Return the report, whatever it says. A call that cannot be checked is a ValueError."""
    allowed = {allow} if isinstance(allow, str) else set(allow)
    if unknown := allowed - ADVICE.keys():
        raise ValueError(f"{min(unknown)!r} is no kind of finding; those are {', '.join(ADVICE)}")
    if trials < 1:
        raise ValueError(f"the number of trials must be at least 1, not {trials}")
    seeds = range(require_seed(seed), require_seed(seed + trials - 1) + 1)
    definition = op._op.registration.definition if isinstance(op, Op) else None
    given, attrs = to_given(op.name, inputs), pack(op.name, definition, dict(attributes))
    if any(map(storage_of, given)):
        raise ValueError(f"{op.name} is given a sparse tensor, and only dense ones can be checked")
    job, child = examiner.Job(_pickled(op), attrs, given, seeds), Child(timeout, progress)
    specs = tuple((each.shape, each.dtype) for each in given)
    call = describe_call(op.name, attrs, specs)
    in_python = definition or (isinstance(op, OpInFile) and is_customop_file(op.path))
    if not in_python and any(dtype != "float32" for _, dtype in specs):
        # Its experiments may crash a sound kernel, so they have a process of their own.
        first = Child(timeout, progress)
        first.run_module(dtypes.__name__, job)
        if verdict := first.facts.get("verdict"):
            child.items.append(verdict)
        if first.facts.get("misreads"):
            note = "that ended the check, as all else would only show its symptoms"
            child.items.append({"note": note})
            child.facts["finished"] = True
            return _report(call, child, allowed, seed)
    child.run_module(examiner.__name__, job, leaks.ENVIRONMENT)
    if "refusal" in child.facts:
        raise ValueError(child.facts["refusal"])
    return _report(call, child, allowed, seed)


def _pickled(op: Op | OpInFile) -> bytes:
    try:
        return pickle.dumps(op)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"{op.name} cannot be sent to another process: {error}") from None


def _report(call: str, child: Child, allowed: set[str], first_seed: int) -> Report:
    findings = [Finding(*item["finding"]) for item in child.items if "finding" in item]
    notes = [item["note"] for item in child.items if "note" in item]
    facts, output = child.facts, ""
    if trouble := facts.get("error") or child.death:
        phase = facts.get("error_in", child.phase)
        kind = "error" if "error" in facts else "hang" if child.hung else "crash"
        if facts.get("unaligned"):
            notes.append(
                "it needs the 16-byte alignment that it always gets, so a read just past a buffer "
                "is seen only if it changes a result"
            )
        else:
            if facts.get("enough"):
                kind, trouble = "alignment", f"needs {facts['enough']}-byte alignment: {trouble}"
            findings.append(Finding(kind, phase, trouble, facts.get("seed", first_seed)))
            output = child.output
            if phase != "exit":
                notes.append(f"that ended the check, in {facts['stage']}")
    found = {each.kind for each in findings}
    covered = [kind for item in child.items for kind in item.get("covered", ())]
    return Report(
        call,
        findings=tuple(each for each in findings if each.kind not in allowed),
        allowed=tuple(each for each in findings if each.kind in allowed),
        ruled_out=tuple(kind for kind in covered if kind not in found),
        notes=tuple(notes),
        output=output,
    )
