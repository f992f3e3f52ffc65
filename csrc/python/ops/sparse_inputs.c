/* Reading CSR and RowSparse. What needs converting or has a fault is left to Python's adapter. */
#include "python/ops/sparse.h"

/* Gives MXSHIM_DENSE for what is neither, or -1 for an exception. */
static int storage_of(PyObject *value) {
  if (PyObject_TypeCheck(value, (PyTypeObject *)hooks.row_sparse)) return MXSHIM_ROW_SPARSE;
  if (PyTuple_Check(value)) return MXSHIM_DENSE; /* A pullback has kept this Reading. */
  PyObject *format = PyObject_GetAttr(value, part_names.format);
  const int is_csr = format ? PyObject_RichCompareBool(format, part_names.csr, Py_EQ) : -1;
  Py_XDECREF(format);
  return is_csr < 0 ? -1 : is_csr ? MXSHIM_CSR : MXSHIM_DENSE;
}

/* Gives the tensor's shape as an array of int64. */
static PyArrayObject *read_shape(PyObject *value) {
  PyObject *given = PyObject_GetAttr(value, part_names.shape);
  PyObject *sizes = given ? PySequence_Tuple(given) : NULL;
  const npy_intp ndim = sizes ? PyTuple_GET_SIZE(sizes) : 0;
  PyArrayObject *shape = sizes ? (PyArrayObject *)PyArray_SimpleNew(1, &ndim, NPY_INT64) : NULL;
  for (npy_intp axis = 0; shape && axis < ndim; axis++) {
    const int64_t size = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes, axis));
    ((int64_t *)PyArray_DATA(shape))[axis] = size;
    if (size == -1 && PyErr_Occurred()) Py_CLEAR(shape);
  }
  Py_XDECREF(given);
  Py_XDECREF(sizes);
  return shape;
}

static bool get_part(PyObject *value, PyObject *name, PyArrayObject **part) {
  return (*part = (PyArrayObject *)PyObject_GetAttr(value, name));
}

static PyObject *fields_of_reading(const Parts *parts, PyArrayObject *shape, int storage) {
  PyObject *gpu = PyLong_FromLong(MXSHIM_ON_CPU), *code = PyLong_FromLong(storage);
  PyObject *fields = gpu && code ? PyTuple_Pack(READING_SIZE, parts->data, parts->data, gpu,
                                                Py_False, shape, code, parts->indices,
                                                (PyObject *)parts->indptr ?: Py_None)
                                 : NULL;
  Py_XDECREF(gpu);
  Py_XDECREF(code);
  return fields;
}

PyObject *sparse_read(PyObject *value) {
  const int storage = storage_of(value);
  if (storage <= MXSHIM_DENSE) return NULL;
  Parts parts = {0};
  PyObject *fields = NULL;
  PyArrayObject *shape = read_shape(value);
  if (shape && get_part(value, part_names.data, &parts.data) &&
      get_part(value, part_names.indices, &parts.indices) &&
      (storage != MXSHIM_CSR || get_part(value, part_names.indptr, &parts.indptr))) {
    const MXShimSpec whole = {PyArray_DATA(shape), PyArray_DIM(shape, 0), 0};
    const Verdict verdict = parts_check(&parts, whole, true);
    if (!verdict.status) fields = fields_of_reading(&parts, shape, storage);
  }
  Py_XDECREF(shape);
  parts_clear(&parts);
  return fields;
}

/* An operand has none of these arrays, only its indices, or those and then its indptr. */
static int count_index_arrays(const Operand *operand) {
  return operand->storage == MXSHIM_CSR ? 2 : operand->storage != MXSHIM_DENSE;
}

static PyArrayObject *index_array(const Operand *input, int which) {
  return (PyArrayObject *)PyTuple_GET_ITEM(input->held, READING_INDICES + which);
}

static bool is_mutated_sparse(const Call *call, int index) {
  return call->operands[index].storage && call->plan->native->written[index];
}

/* The new Reading holds the same values and shape, into which the operand points. */
static bool copy_mutated_indices(Call *call) {
  for (int i = 0; i < call->num_inputs; i++) {
    if (!is_mutated_sparse(call, i)) continue;
    Operand *input = call->operands + i;
    PyObject *reading =
        PyObject_CallMethod((PyObject *)input->adapter, "with_own_indices", "(O)", input->held);
    if (!reading) return false;
    Py_SETREF(input->held, reading);
  }
  return true;
}

bool sparse_write_indices(const Call *call) {
  for (int i = 0; i < call->num_inputs; i++) {
    const Operand *input = call->operands + i;
    if (is_mutated_sparse(call, i) &&
        !succeeded(PyObject_CallMethod((PyObject *)input->adapter, "write_indices", "OO",
                                       input->value, input->held))) {
      return refuse_with_exception(call, MXSHIM_UNREADABLE, i);
    }
  }
  return true;
}

bool sparse_list_indices(Call *call) {
  if (!copy_mutated_indices(call)) return false;
  const int count = call->count;
  int64_t *rows = call->run.sparse = PyMem_Calloc(4 * count, sizeof *rows);
  if (!rows) return PyErr_NoMemory();
  for (int i = 0; i < call->num_inputs; i++) {
    for (int which = 0; which < count_index_arrays(call->operands + i); which++) {
      PyArrayObject *array = index_array(call->operands + i, which);
      rows[which * count + i] = (intptr_t)PyArray_DATA(array);
      rows[(2 + which) * count + i] = PyArray_DIM(array, 0);
    }
  }
  return true;
}

bool sparse_indices_overlap(const Operand *input, const void *start, size_t size) {
  for (int which = 0; which < count_index_arrays(input); which++) {
    PyArrayObject *array = index_array(input, which);
    const uintptr_t ours = (uintptr_t)PyArray_DATA(array), theirs = (uintptr_t)start;
    if (Py_MAX(ours, theirs) < Py_MIN(ours + PyArray_NBYTES(array), theirs + size)) return true;
  }
  return false;
}
