/* Bringing a sparse tensor's arrays into the form that kernels expect, or saying why not. */
#include "python/ops/sparse.h"
#include "simd/evaluate.h"

struct PartNames part_names;
static int widest_arch;

bool sparse_start(void) {
  for (int arch = 0; mxshim_arch_name(arch); arch++) {
    if (mxshim_arch_available(arch)) widest_arch = arch;
  }
#define NAME(name) (part_names.name = PyUnicode_InternFromString(#name))
  return NAME(data) && NAME(indices) && NAME(indptr) && NAME(shape) && NAME(format) && NAME(csr);
}

void parts_clear(Parts *parts) {
  Py_CLEAR(parts->data);
  Py_CLEAR(parts->indices);
  Py_CLEAR(parts->indptr);
}

bool keep_first_rows(PyArrayObject **array, npy_intp count) {
  PyArrayObject *whole = *array;
  if (PyArray_DIM(whole, 0) <= count) return true;
  npy_intp shape[NPY_MAXDIMS];
  memcpy(shape, PyArray_DIMS(whole), PyArray_NDIM(whole) * sizeof *shape);
  shape[0] = count;
  *array = (PyArrayObject *)PyArray_NewFromDescr(
      &PyArray_Type, (PyArray_Descr *)Py_NewRef(PyArray_DESCR(whole)), PyArray_NDIM(whole), shape,
      PyArray_STRIDES(whole), PyArray_DATA(whole), PyArray_FLAGS(whole) & NPY_ARRAY_WRITEABLE,
      NULL);
  if (!*array) return *array = whole, false;
  return !PyArray_SetBaseObject(*array, (PyObject *)whole);
}

static bool is_integer_vector(PyArrayObject *array) {
  return PyArray_Check(array) && PyArray_NDIM(array) == 1 && PyArray_ISINTEGER(array);
}

/* Makes `*array` int64. One of int32 moves to `*narrow`, for the check to widen as it goes. */
static bool make_wide(PyArrayObject **array, PyArrayObject **narrow, Indices *indices) {
  PyArrayObject *given = *array;
  const bool is_plain = PyArray_ISCARRAY_RO(given) && PyArray_ISSIGNED(given);
  const int width = is_plain ? PyArray_ITEMSIZE(given) : 0;
  *indices = (Indices){PyArray_DATA(given), NULL, PyArray_DIM(given, 0)};
  if (width == sizeof(int64_t)) return true;
  PyObject *wide = array_new(dtypes[MXSHIM_INT64], 1, &indices->size, sizeof(int64_t), NULL);
  if (!wide) return false;
  *narrow = given, *array = (PyArrayObject *)wide;
  indices->values = PyArray_DATA(*array);
  if (width != sizeof(int32_t)) return !PyArray_CopyInto(*array, given);
  indices->narrow = PyArray_DATA(given);
  return true;
}

static bool has_fitting_data(const Parts *parts, MXShimSpec whole) {
  PyArrayObject *data = parts->data;
  if (!PyArray_Check(data)) return false;
  if (parts->indptr) return whole.ndim == 2 && PyArray_NDIM(data) == 1;
  return whole.ndim && PyArray_NDIM(data) == whole.ndim &&
         PyArray_DIM(data, 0) == PyArray_DIM(parts->indices, 0) &&
         PyArray_CompareLists(PyArray_DIMS(data) + 1, whole.shape + 1, whole.ndim - 1);
}

/* CSR's arrays may go on past the last row. */
static Verdict drop_spare_room(Parts *parts, Indices indptr, int64_t rows, Indices *indices) {
  const int64_t room = Py_MIN(PyArray_DIM(parts->data, 0), indices->size);
  if (rows < 0 || indptr.size - 1 != rows) return (Verdict){MXSHIM_BAD_INDPTR, room};
  const int64_t used = indptr.narrow ? indptr.narrow[rows] : indptr.values[rows];
  if (used < 0 || used > room) return (Verdict){MXSHIM_BAD_INDPTR, room};
  indices->size = used;
  const bool ok = keep_first_rows(&parts->data, used) && keep_first_rows(&parts->indices, used);
  return (Verdict){ok ? MXSHIM_OK : MXSHIM_RAISED, 0};
}

static Verdict check_on(int arch, Parts *parts, MXShimSpec whole, bool needs_order) {
  const bool csr = parts->indptr;
  if (!is_integer_vector(parts->indices)) return (Verdict){MXSHIM_NOT_INDICES, 0};
  if (csr && !is_integer_vector(parts->indptr)) return (Verdict){MXSHIM_NOT_INDICES, 1};
  if (!has_fitting_data(parts, whole)) return (Verdict){MXSHIM_UNFIT_DATA, 0};
  Parts narrow = {0};
  Indices indices, indptr = {0};
  const bool wide = make_wide(&parts->indices, &narrow.indices, &indices) &&
                    (!csr || make_wide(&parts->indptr, &narrow.indptr, &indptr));
  Verdict verdict = {wide ? MXSHIM_OK : MXSHIM_RAISED, 0};
  if (wide && csr) verdict = drop_spare_room(parts, indptr, whole.shape[0], &indices);
  if (!verdict.status) {
    PyThreadState *thread = indices.size + indptr.size >= LONG_PASS ? PyEval_SaveThread() : NULL;
    const int64_t bound = Py_MAX(whole.shape[csr], 0);
    verdict = check_indices(indices, csr ? &indptr : NULL, bound, needs_order, arch);
    if (thread) PyEval_RestoreThread(thread);
  }
  parts_clear(&narrow);
  return verdict;
}

Verdict parts_check(Parts *parts, MXShimSpec whole, bool needs_order) {
  return check_on(widest_arch, parts, whole, needs_order);
}

/* check_sparse(data, indices, indptr or None, shape, arch=the widest) gives (status, got, parts) */
PyObject *sparse_check(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *data, *indices, *indptr, *sizes;
  int arch = widest_arch;
  if (!PyArg_ParseTuple(args, "OOOO|i", &data, &indices, &indptr, &sizes, &arch)) return NULL;
  if (arch < 0 || arch > widest_arch) return PyErr_BadArgument(), NULL;
  npy_intp shape[NPY_MAXDIMS];
  const int ndim = PyArray_IntpFromSequence(sizes, shape, NPY_MAXDIMS);
  if (ndim < 0) return NULL;
  Parts parts = {(PyArrayObject *)Py_NewRef(data), (PyArrayObject *)Py_NewRef(indices),
                 indptr == Py_None ? NULL : (PyArrayObject *)Py_NewRef(indptr)};
  const Verdict verdict = check_on(arch, &parts, (MXShimSpec){shape, ndim, 0}, true);
  PyObject *result = verdict.status == MXSHIM_RAISED
                         ? NULL
                         : Py_BuildValue("iL(OOO)", verdict.status, (long long)verdict.got,
                                         parts.data, parts.indices,
                                         (PyObject *)parts.indptr ?: Py_None);
  parts_clear(&parts);
  return result;
}
