"""One call in a JAX program: what is settled when it is traced."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from mxshim.host.plan import Plan
from mxshim.host.planner import Planner
from mxshim.jax.streams import Streams
from mxshim.tensor import Shape


@dataclass(eq=False)
class Subject:
    """One definition of an operator as it was wrapped, and what its calls have shown."""

    planner: Planner
    is_pure: bool
    has_compiled_backward: bool = False

    @property
    def name(self) -> str:
        return self.planner.name


class Call(NamedTuple):
    subject: Subject
    plan: Plan
    streams: Streams | None
    # "issues": a last result is the ticket of its state. "redeems": a last operand is that ticket.
    ticket: Literal["issues", "redeems"] | None = None
    # The axes that vmap put first. An operand has the size of each, or 1.
    batch: Shape = ()
    eager: bool = False

    @property
    def is_pure(self) -> bool:
        return self.subject.is_pure and not self.ticket

    def __repr__(self) -> str:
        return f"{self.subject.name}.{self.plan.phase}"
