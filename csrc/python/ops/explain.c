/* Handing a fault to Python, with what it needs to know of the call to word it. */
#include "python/ops/ops.h"

PyObject *shape_tuple(MXShimSpec spec) {
  PyObject *shape = PyTuple_New(spec.ndim);
  for (int axis = 0; shape && axis < spec.ndim; axis++) {
    PyObject *size = PyLong_FromLongLong(spec.shape[axis]);
    if (size) PyTuple_SET_ITEM(shape, axis, size);
    else Py_CLEAR(shape);
  }
  return shape;
}

static PyObject *or_none(const void *object) { return object ? (PyObject *)object : Py_None; }

/* The fields of mxshim.host.messages.Operand. */
static PyObject *describe(const Operand *operand) {
  PyArray_Descr *dtype =
      operand->layout ? PyArray_DESCR(operand->layout) : dtypes[operand->spec.dtype];
  PyObject *shape = shape_tuple(operand->spec);
  return !shape ? NULL
                : Py_BuildValue("NOiOO", shape, dtype, operand->gpu, or_none(operand->adapter),
                                or_none(operand->value));
}

bool explain(const Call *call) {
  /* Any allocation may start the collector, whose finalizers may record faults of their own. */
  const MXShimFault fault = mxshim_fault_take();
  PyObject *operands = PyTuple_New(call->count);
  for (int i = 0; operands && i < call->count; i++) {
    PyObject *described = describe(call->operands + i);
    if (described) PyTuple_SET_ITEM(operands, i, described);
    else Py_CLEAR(operands);
  }
  PyObject *args = !operands ? NULL
                             : Py_BuildValue("OONiOOOO", call->registration, call->attrs, operands,
                                             call->num_inputs, call->has_out ? Py_True : Py_False,
                                             call->is_backward ? Py_True : Py_False,
                                             or_none(call->plan), or_none(call->creator));
  mxshim_fault_set(fault);
  if (args) {
    succeeded(PyObject_Vectorcall(hooks.explain, PySequence_Fast_ITEMS(args), Py_SIZE(args), NULL));
  }
  Py_XDECREF(args);
  mxshim_fault_clear(); /* Python takes the fault, unless memory runs out first. */
  return false;
}

bool refuse(const Call *call, int status, int index, int64_t got) {
  mxshim_fail_at(status, index, got, 0);
  return explain(call);
}

bool refuse_with_exception(const Call *call, int status, int index) {
  exception_record_current();
  mxshim_fault_to_amend()->status = status;
  mxshim_fault_to_amend()->index = index;
  return explain(call);
}
