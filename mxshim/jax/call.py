"""The parameter of the JAX primitive, which holds all that is settled when a call is traced."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from mxshim._fastcall import Plan
from mxshim.jax.rng import SeededThread
from mxshim.loader.registry import Registration
from mxshim.tensor import Shape


@dataclass(eq=False)
class WrappedOp:
    """What all traced calls of one wrapped operator share."""

    registration: Registration
    is_pure: bool
    has_compiled_backward: bool = False

    @property
    def name(self) -> str:
        return self.registration.name


class TracedCall(NamedTuple):
    op: WrappedOp
    plan: Plan
    seeded_thread: SeededThread | None
    # A forward that "saves" its state gives the state's ID as its last result, and the backward
    # that "restores" the state takes that ID as its last operand.
    state_role: Literal["saves", "restores"] | None = None
    # These are the sizes of the leading axes that vmap added. An operand may have 1 for any.
    batch: Shape = ()
    eager: bool = False

    @property
    def is_pure(self) -> bool:
        return self.op.is_pure and not self.state_role

    def __repr__(self) -> str:
        return f"{self.op.name}.{self.plan.phase}"
