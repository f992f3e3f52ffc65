"""The base class of stateful operators written in Python."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar

from mxshim.dtype import DType
from mxshim.errors import OpError
from mxshim.tensor import Array, Shape


class StatefulOp:
    """Subclass this, and pass the class to `mxshim.register`. Each instance is one state.

    The parameters of `__init__` are the operator's attributes. They cross the C boundary as text,
    and are converted back by their annotations. Every class method below is given, by keyword,
    whichever of them it accepts.

    `num_inputs`, `num_outputs` and `mutated_inputs` (the positions of inputs that `forward` changes
    in place) may be class methods too, when they depend on the attributes.
    """

    num_inputs: ClassVar[int | Callable[..., int]] = 1
    num_outputs: ClassVar[int | Callable[..., int]] = 1
    mutated_inputs: ClassVar[Collection[int] | Callable[..., Collection[int]]] = ()

    def __init__(self) -> None:
        pass

    @classmethod
    def infer_shape(cls, shapes: list[Shape], /, *args: Any, **attrs: Any) -> Any:
        """Return a shape for each output. None, the default, means all like input 0."""

    @classmethod
    def infer_type(cls, dtypes: list[DType], /, *args: Any, **attrs: Any) -> Any:
        """Return a dtype for each output. None, the default, means all like input 0."""

    def forward(self, inputs: list[Array], outputs: list[Array]) -> Any:
        """Write into `outputs`, which start as zeros, or return the results."""
        raise NotImplementedError

    def backward(
        self,
        out_grads: list[Array],
        inputs: list[Array],
        outputs: list[Array],
        in_grads: list[Array],
    ) -> Any:
        """Write into `in_grads`, which start as zeros, or return the gradients."""
        raise OpError(f"{type(self).__name__} is forward-only: it defines no backward()")

    def destroy(self) -> None:
        """Release what this state owns. C calls this exactly once, unless `__init__` raised."""
