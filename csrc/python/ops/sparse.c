/* Checking a sparse tensor's indices in one pass, where NumPy would take five. */
#include "python/ops/ops.h"

enum { UNORDERED = 1, OUT_OF_RANGE = 2, BAD_INDPTR = 4 }; /* as in mxshim/sparse.py */

static bool is_int64_vector(PyObject *object) {
  PyArrayObject *array = (PyArrayObject *)object;
  return PyArray_Check(object) && PyArray_NDIM(array) == 1 && PyArray_ISCARRAY_RO(array) &&
         PyArray_ISSIGNED(array) && PyArray_ITEMSIZE(array) == sizeof(int64_t);
}

/* Counts the indices that are no greater than the one before. That holds only if none is out of
 * range, which would set the top bit of `*signs`. Subtraction does the comparing, as every
 * processor has that for vectors. */
static uint64_t count_falls(const int64_t *indices, int64_t size, uint64_t bound, uint64_t *signs) {
  typedef uint64_t Pair __attribute__((vector_size(16), aligned(8), may_alias));
  Pair falls = {0}, outside = {0};
  int64_t i = 1;
#pragma GCC unroll 4
  for (; i + 2 <= size; i += 2) {
    const Pair these = *(const Pair *)(indices + i), earlier = *(const Pair *)(indices + i - 1);
    outside |= these | (bound - 1 - these);
    falls += (these - earlier - 1) >> 63;
  }
  *signs = outside[0] | outside[1];
  if (size) {
    const uint64_t first = indices[0], last = indices[size - 1];
    *signs |= first | (bound - 1 - first) | last | (bound - 1 - last);
  }
  return falls[0] + falls[1] + (i < size && indices[i] <= indices[i - 1]);
}

/* index_faults(indices, indptr or None, bound) */
PyObject *index_faults(PyObject *Py_UNUSED(module), PyObject *args) {
  PyArrayObject *index_array, *indptr_array;
  unsigned long long bound;
  if (!PyArg_ParseTuple(args, "OOK", &index_array, &indptr_array, &bound)) return NULL;
  const bool csr = (PyObject *)indptr_array != Py_None;
  if (!is_int64_vector((PyObject *)index_array) ||
      (csr && !is_int64_vector((PyObject *)indptr_array))) {
    return PyErr_BadArgument(), NULL;
  }
  const int64_t *indices = PyArray_DATA(index_array), size = PyArray_DIM(index_array, 0);
  const int64_t whole[] = {0, size}, *indptr = csr ? PyArray_DATA(indptr_array) : whole;
  const int64_t rows = csr ? PyArray_DIM(indptr_array, 0) - 1 : 1;
  if (rows < 0 || indptr[0] != 0 || indptr[rows] != size) return PyLong_FromLong(BAD_INDPTR);
  /* The indices are in order if each one that fails to rise is the first of its row. */
  uint64_t signs, falls = count_falls(indices, size, bound, &signs);
  for (int64_t row = 0; row < rows; row++) {
    const int64_t start = indptr[row], end = indptr[row + 1];
    if (end < start || end > size) return PyLong_FromLong(BAD_INDPTR);
    if (0 < start && start < end) falls -= indices[start] <= indices[start - 1];
  }
  return PyLong_FromLong(signs >> 63 ? OUT_OF_RANGE : falls ? UNORDERED : 0);
}
