"""Driving a CustomOp as MXNet does. One instance of `Driver` is one state of the provider's."""

import contextvars
import operator
from typing import Any, NoReturn

import numpy as np

from mxshim._fastcall import adapter_for
from mxshim.customop.absent import refuse
from mxshim.customop.description import Description
from mxshim.customop.ndarray import NDArray
from mxshim.errors import OpError
from mxshim.provider.stateful import StatefulOp
from mxshim.tensor import Array, Spec, describe

_SPEC = operator.attrgetter("shape", "dtype")

# MXNet never warns of NaN or overflow. `_quiet().run` is np.errstate, at a fifth of the cost.
if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
    (_context := contextvars.Context()).run(np.seterr, all="ignore")
    _quiet: Any = _context.copy
else:

    class _quiet:  # type: ignore[no-redef]
        def run(self, function: Any, *args: Any, **kwargs: Any) -> None:
            with np.errstate(all="ignore"):
                function(*args, **kwargs)


class Undeclared(NDArray):
    """What a backward gets for an array that it did not ask for."""

    shape, dtype = (), None

    def __init__(self) -> None:
        pass

    @property
    def _array(self) -> NoReturn:  # type: ignore[override]
        refuse("backward uses an array that need_top_grad or declare_backward_dependency left out")


class Driver(StatefulOp):
    operator: Any = None  # the CustomOp, once there has been a forward
    specs: tuple[Spec, ...] | None = None  # the inputs that it was created for
    # The operator has copies of the aux states, so that any view of them that it keeps stays live.
    aux: tuple[NDArray, ...] = ()
    overwritten: dict[int, NDArray] | None = None  # the arguments that the latest forward changed
    # The definition's `recorded` sets these two.
    callers_aux: tuple[Any, ...] | None = None
    as_mxnet = False
    # The definition's `created` sets these two, for a state that lasts.
    any_shape = False
    at_creation: dict[str, Any] | None = None  # the operator's first attributes

    def __init__(self, description: Description) -> None:
        self.description = description

    def create(self, specs: tuple[Spec, ...]) -> None:
        self.operator, self.specs = self.description.new_operator(specs), specs
        if self.at_creation is not None:
            self.at_creation = dict(vars(self.operator))
        if self.description.has_aux:
            self._allocate_aux(specs)

    def _allocate_aux(self, specs: tuple[Spec, ...]) -> None:
        aux = specs[self.description.num_arguments :]
        if aux != (*map(_SPEC, self.aux),):
            self.aux = tuple(NDArray(np.empty(*spec)) for spec in aux)

    def _check_other(self, specs: tuple[Spec, ...], created: tuple[Spec, ...]) -> None:
        """MXNet would make a new operator object, and all that this one has learnt would go."""
        mismatch = f"this state was created for ({describe(created)}), not ({describe(specs)})"
        if [dtype for _, dtype in specs] != [dtype for _, dtype in created]:
            raise TypeError(f"{self.description.name}: {mismatch}")
        if not self.any_shape:
            raise ValueError(
                f"{self.description.name}: {mismatch}; if it copes with any shape, create it with "
                "any_shape=True"
            )

    def forward(self, inputs: list[Array], outputs: list[Array], training: bool) -> None:
        self.description.refresh()
        specs = (*map(_SPEC, inputs),)
        if self.specs is None:
            self.create(specs)
        elif specs != self.specs:
            self._check_other(specs, self.specs)
        if self.any_shape:
            self._allocate_aux(specs)
        if self.aux:
            count = self.description.num_arguments
            inputs, aux = inputs[:count], inputs[count:]
            self._fill_aux(aux)
        in_data = [*map(NDArray, inputs)]
        self.overwritten = None
        if training:  # A framework may be recording this call by other means.
            self.callers_aux, self.as_mxnet = None, False
        _quiet().run(
            self.operator.forward,
            is_train=1 if training else 0,
            req=["write"] * len(outputs),
            in_data=in_data[:],
            out_data=[*map(NDArray, outputs)],
            aux=[*self.aux],
        )
        for index, given in enumerate(inputs):
            # The caller's array is spared, but the backward must see what was written.
            if (array := in_data[index]._array) is not given and (array != given).any():
                self.overwritten = {**(self.overwritten or {}), index: in_data[index]}
        if self.aux:
            for target, own in zip(aux, self.aux, strict=True):
                target[...] = own._array

    def backward(
        self,
        out_grads: list[Array],
        inputs: list[Array],
        outputs: list[Array],
        in_grads: list[Array],
    ) -> None:
        description, count = self.description, self.description.num_arguments
        arrays = list(map(NDArray, [*out_grads, *inputs[:count], *outputs]))
        first, last = len(outputs), len(outputs) + count
        for index, array in (self.overwritten or {}).items():
            arrays[first + index] = array
        arrays = [x if i in description.declared else Undeclared() for i, x in enumerate(arrays)]
        readings = [adapter_for(each).read(each) for each in self.callers_aux or ()]
        self._fill_aux(aux := [each.layout for each in readings] or inputs[count:])
        _quiet().run(
            self.operator.backward,
            req=["write"] * count,
            out_grad=arrays[:first],
            in_data=arrays[first:last],
            out_data=arrays[last:],
            in_grad=[*map(NDArray, in_grads[:count])],
            aux=[*self.aux],
        )
        if description.drops_gradient and not self.as_mxnet:
            _quiet().run(_scale, description.name, in_grads, out_grads)
        for index, (target, own) in enumerate(zip(aux, self.aux, strict=True)):
            if not np.array_equal(target, own._array, equal_nan=True):
                self._write_aux(index, target)

    def _fill_aux(self, arrays: list[Array]) -> None:
        for own, array in zip(self.aux, arrays, strict=True):
            own._array[...] = array

    def _write_aux(self, index: int, target: Array) -> None:
        if not self.callers_aux:
            raise OpError(
                f"{self.description.name} changes an aux state in its backward, and from here that "
                "could not reach the caller; use vjp, or PyTorch outside torch.compile"
            )
        target[...] = self.aux[index]._array
        if wrote := adapter_for(value := self.callers_aux[index]).wrote:
            wrote(value)


def _scale(name: str, gradients: list[Array], incoming: list[Array]) -> None:
    """Apply the incoming gradient that a loss drops, as a framework's users expect."""
    if not (gradients := [each for each in gradients if each.dtype.kind == "f" and each.any()]):
        return
    # An output that the caller did not use has a gradient of zeros.
    used = [np.unique(each) for each in incoming if each.any()]
    if len(factors := np.unique(np.concatenate(used)) if used else [0]) > 1:
        raise OpError(
            f"{name} drops the incoming gradient (need_top_grad=False), so only a uniform one can "
            f"be applied, and this one runs from {factors[0]:g} to {factors[-1]:g}; reduce its "
            "output with sum() or mean(), times one weight"
        )
    for gradient in gradients:
        gradient *= factors[0]
