"""The child process of a check: it loads the operator and goes through the stages."""

import gc
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mxshim.host.attrs import Attrs
from mxshim.tensor import Array, TensorSpec
from mxshim.testing import channel, stages
from mxshim.testing.gradients import gradients
from mxshim.testing.guard import Watch
from mxshim.testing.harness import BACKWARD, FORWARD, Harness, Results, Trial
from mxshim.testing.inputs import make_gradients, make_inputs
from mxshim.testing.leaks import leaks
from mxshim.testing.loading import means_no_backward

# Each stage is listed with the kinds of finding that it rules out, and returns a reason if it could
# not look for them. A crash ends the check, so the stages likeliest to crash come last.
_STAGES: list[tuple[Callable[[Harness, Trial, Results], str | None], tuple[str, ...]]] = [
    (stages.repeats, ("varies",)),
    (stages.bounds, ("overrun", "mutation")),
    (stages.outputs, ("unwritten",)),
    (stages.workspace, ("workspace",)),
    (gradients, ("gradient",)),
    (leaks, ("leak",)),
    (stages.alignment, ("alignment",)),
    (stages.last_bytes, ()),
]


class Job(NamedTuple):
    op: bytes  # pickled, as loading it is a phase of the check
    attrs: Attrs
    inputs: list[Array | TensorSpec]
    seeds: range


def main() -> None:
    job: Job = channel.receive()
    np.seterr(all="ignore")
    try:
        channel.send(stage="loading")
        with channel.phase("loading"):
            op = pickle.loads(job.op)
        with channel.phase("inference"):
            harness = Harness(op, job.attrs, tuple((x.shape, x.dtype) for x in job.inputs))
        gc.freeze()  # so that the leak stage's many collections skip all that exists now
        with Watch(harness.hit_fence):
            _first_run(harness, _trial(harness, job, job.seeds[0]))
            _examine(harness, job)
    except Exception as error:
        channel.send(refusal=channel.explain(error))
    channel.finish()


def _trial(harness: Harness, job: Job, seed: int) -> Trial:
    gradients = make_gradients(harness.forward.outputs, seed) if harness.backward else []
    return Trial(seed, make_inputs(job.inputs, seed), gradients)


def _first_run(harness: Harness, trial: Trial) -> None:
    """Learn whether the operator accepts the call, and whether its backward works."""
    channel.send(stage="first run")
    try:
        harness.run(trial)
    except Exception as error:
        if harness.phase in (FORWARD, "state creation"):
            raise
        if harness.phase == BACKWARD:  # any other failure recurs in the first stage
            harness.backward = None
            if not (harness.stateful and means_no_backward(error)):
                harness.find("error", BACKWARD, channel.explain(error))


def _examine(harness: Harness, job: Job) -> None:
    for number, (stage, kinds) in enumerate(_STAGES, 1):
        title = f"stage {number} of {len(_STAGES)}, {stage.__name__.replace('_', ' ')}"
        obstacles = []
        for seed in job.seeds:
            channel.send(stage=f"{title}, seed {seed}", seed=seed)
            trial = _trial(harness, job, seed)
            try:
                obstacles.append(stage(harness, trial, harness.run(trial)))
            except Exception as error:
                return channel.send(error=channel.explain(error), error_in=harness.phase)
        if all(obstacles):
            harness.note(f"not checked for {kinds[0]!r}: {obstacles[0]}")
        else:
            channel.send(item={"covered": kinds})
