/* Recognising the calls whose arrays csrc/simd/broadcast.h can walk. */
#include "python/packet/program.h"

static bool has_shape(PyArrayObject *array, const Contiguous *self) {
  if (PyArray_NDIM(array) != self->ndim) return false;
  for (int axis = 0; axis < self->ndim; axis++) {
    if (PyArray_DIM(array, axis) != self->shape[axis]) return false;
  }
  return true;
}

/* Gives an array's size along an axis of the common shape. */
static npy_intp extent(PyArrayObject *array, int axis, int ndim) {
  const int own = axis - (ndim - PyArray_NDIM(array));
  return own < 0 ? 1 : PyArray_DIM(array, own);
}

/* The axes that an input does not broadcast along must be next to each other. */
static bool read_cycle(MXShimCycle *cycle, PyArrayObject *array, const Contiguous *self) {
  *cycle = (MXShimCycle){.count = 1, .repeat = 1};
  bool has_ended = false;
  for (int axis = self->ndim - 1; axis >= 0; axis--) {
    if (self->shape[axis] == 1) continue;
    if (extent(array, axis, self->ndim) > 1) {
      if (has_ended) return false;
      cycle->count *= self->shape[axis];
    } else if (cycle->count > 1) {
      has_ended = true;
    } else {
      cycle->repeat *= self->shape[axis];
    }
  }
  if (cycle->count == 1) cycle->repeat = 1;
  return true;
}

NOINLINE static bool broadcast(Contiguous *self) {
  npy_intp room = NPY_MAX_INTP / 16; /* so that no size wraps round */
  self->size = 1;
  for (int axis = 0; axis < self->ndim; axis++) {
    npy_intp common = 1;
    for (int i = 0; i < self->num_inputs; i++) {
      const npy_intp own = extent(self->arrays[i], axis, self->ndim);
      if (!own || (own != 1 && common != 1 && own != common)) return false;
      if (own != 1) common = own;
    }
    if (!(room /= common)) return false;
    self->size *= self->shape[axis] = common;
  }
  for (int i = 0; i < self->num_inputs; i++) {
    PyArrayObject *array = self->arrays[i];
    if (!has_shape(array, self)) self->smaller |= 1u << i;
    if (PyArray_SIZE(array) == self->size) continue;
    self->operands.cyclic |= 1u << i;
    if (!read_cycle(&self->operands.cycles[i], array, self)) return false;
  }
  return true;
}

bool read_inputs(Contiguous *self) {
  PyArrayObject *first = self->arrays[0];
  const int type = PyArray_TYPE(first);
  if (type != NPY_FLOAT && type != NPY_DOUBLE) return false;
  if ((self->ndim = PyArray_NDIM(first)) > MXSHIM_MAX_NDIM) return false;
  self->smaller = self->operands.cyclic = 0;
  self->size = 1;
  for (int i = 0; i < self->ndim; i++) self->size *= self->shape[i] = PyArray_DIM(first, i);
  bool are_alike = true;
  for (int i = 0; i < self->num_inputs; i++) {
    PyArrayObject *array = self->arrays[i];
    if (!PyArray_ISCARRAY_RO(array) || PyArray_TYPE(array) != type) return false;
    are_alike = are_alike && has_shape(array, self);
    if (PyArray_NDIM(array) > self->ndim) self->ndim = PyArray_NDIM(array);
  }
  return are_alike || (self->ndim <= MXSHIM_MAX_NDIM && broadcast(self));
}

bool read_outputs(Contiguous *self, PyObject *out) {
  const bool several = PyTuple_CheckExact(out);
  const Py_ssize_t count = several ? PyTuple_GET_SIZE(out) : 1;
  if (count > MXSHIM_MAX_OPERANDS) return false;
  const npy_intp item_size = PyArray_ITEMSIZE(self->arrays[0]);
  for (self->num_outputs = 0; self->num_outputs < count; self->num_outputs++) {
    PyObject *object = several ? PyTuple_GET_ITEM(out, self->num_outputs) : out;
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_CheckExact(object) || !PyArray_ISCARRAY(array) || !has_shape(array, self) ||
        PyArray_TYPE(array) != PyArray_TYPE(self->arrays[0])) {
      return false;
    }
    const int position = self->num_inputs + self->num_outputs;
    for (int i = 0; i < position; i++) {
      const bool is_input = i < self->num_inputs;
      const bool is_cyclic = is_input && self->operands.cyclic >> i & 1;
      const npy_intp size = is_cyclic ? (npy_intp)self->operands.cycles[i].count : self->size;
      const intptr_t gap = (intptr_t)PyArray_DATA(array) - (intptr_t)PyArray_DATA(self->arrays[i]);
      const bool is_in_place = !gap && is_input && !is_cyclic;
      if (gap < size * item_size && -gap < self->size * item_size && !is_in_place) return false;
    }
    self->arrays[position] = array;
  }
  return true;
}
