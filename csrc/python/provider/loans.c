/* The arrays that a Python operator is given. It may keep any of them, or a view of one, and what
 * it keeps must never change or dangle, though a host reuses its memory. One rule serves all hosts:
 *
 * - A small tensor is copied.
 * - A large one is copied the first time, and for good once the operator has kept one in its place.
 * - Otherwise the operator borrows the host's memory. If it then keeps that after all, its views
 *   are moved onto a copy before the call returns. */
#include <sys/mman.h>

#include "python/provider/served.h"

enum { SMALLEST_MAPPED = 1 << 17 };

/* A word is written only when it changes, as all threads read it on every call. */
static inline void set_place(_Atomic uint64_t *word, const Loan *loan, bool value) {
  if (MXSHIM_USUALLY(!!(*word & loan->place) == value)) return;
  if (value) *word |= loan->place;
  else *word &= ~loan->place;
}

bool loan_describe(Loan *loan, Caches *caches, const MXShimWork *work, int position,
                   bool is_mutated) {
  const bool is_output = position >= work->inputs.count;
  const MXShimTensors *side = is_output ? &work->outputs : &work->inputs;
  const int i = position - is_output * work->inputs.count;
  const MXShimSpec spec = {side->shapes[i], side->ndims[i], side->dtypes[i]};
  if ((unsigned)spec.dtype >= MXSHIM_NUM_DTYPES) return PyErr_BadArgument();
  size_t size = mxshim_item_size(spec.dtype);
  for (int axis = 0; axis < spec.ndim; axis++) size *= spec.shape[axis];
  const uint64_t place = (uint64_t)1 << (i % 16 + 16 * is_output + 32 * !work->is_forward);
  PyObject **spare = caches->spares + (position + !work->is_forward * NUM_SPARES / 2) % NUM_SPARES;
  *loan = (Loan){spec, side->data[i], size, position, place, spare, is_output,
                 is_output || is_mutated, false, false, false, NULL};
  return true;
}

static PyArrayObject *array_on(const Loan *loan, void *data) {
  const MXShimSpec spec = loan->spec;
  return (PyArrayObject *)PyArray_NewFromDescr(&PyArray_Type,
                                               (PyArray_Descr *)Py_NewRef(dtypes[spec.dtype]),
                                               spec.ndim, spec.shape, NULL, data,
                                               NPY_ARRAY_CARRAY, NULL);
}

bool has_spec(PyObject *value, MXShimSpec spec) {
  PyArrayObject *array = (PyArrayObject *)value;
  return PyArray_CheckExact(value) && PyArray_DESCR(array) == dtypes[spec.dtype] &&
         mxshim_same_shape((MXShimSpec){PyArray_DIMS(array), PyArray_NDIM(array), 0}, spec);
}

/* Whether nothing but one reference can reach the array's memory. */
static bool is_unshared(PyArrayObject *array) {
  if (!is_only_reference((PyObject *)array)) return false;
  if (((PyArrayObject_fields *)array)->weakreflist) return false;
  PyObject *base = PyArray_BASE(array);
  if (!base) return PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA);
  return PyArray_CheckExact(base) && is_unshared((PyArrayObject *)base) &&
         PyArray_NBYTES((PyArrayObject *)base) == PyArray_NBYTES(array);
}

static void unmap(PyObject *capsule) {
  munmap(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

/* These zeros cost nothing unless they are used. */
NOINLINE static PyArrayObject *untouched_zeros(const Loan *loan) {
  void *pages = mmap(NULL, loan->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return (PyArrayObject *)PyErr_NoMemory();
  PyObject *capsule = PyCapsule_New(pages, NULL, unmap);
  if (!capsule) return munmap(pages, loan->size), NULL;
  PyCapsule_SetContext(capsule, (void *)loan->size);
  PyArrayObject *array = array_on(loan, pages);
  if (!array) Py_DECREF(capsule);
  else if (PyArray_SetBaseObject(array, capsule)) Py_CLEAR(array);
  return array;
}

static PyArrayObject *copy_of(const Loan *loan) {
  PyObject *spare = slot_take(loan->spare);
  PyArrayObject *array = (PyArrayObject *)spare;
  bool zeroed = false;
  /* `is_kept` could not read the exact count of an array that another thread made. */
  if (spare && has_spec(spare, loan->spec) && is_only_reference(spare)) {
    PyArray_ENABLEFLAGS(array, NPY_ARRAY_WRITEABLE);
  } else {
    Py_XDECREF(spare);
    const MXShimSpec spec = loan->spec;
    array = (PyArrayObject *)array_new(dtypes[spec.dtype], spec.ndim, spec.shape, 1,
                                       loan->is_output ? &zeroed : NULL);
  }
  if (!array || !loan->size || zeroed) return array;
  if (loan->is_output) memset(PyArray_DATA(array), 0, loan->size);
  else memcpy(PyArray_DATA(array), loan->data, loan->size);
  return array;
}

bool loan_begin(Loan *loan, Definition *definition, const MXShimWork *work) {
  loan->is_large = loan->size > definition->largest_copied;
  const uint64_t trusted = definition->tried & ~definition->kept;
  if (loan->size >= SMALLEST_MAPPED && definition->replaced & loan->place) {
    loan->array = untouched_zeros(loan); /* Last time, it returned a new array instead. */
  } else if (!loan->is_large || !(trusted & loan->place)) {
    loan->array = copy_of(loan);
  } else {
    loan->array = array_on(loan, loan->data), loan->is_lent = true;
    const bool *zeroed = work->run ? work->run->zeroed : NULL;
    if (loan->is_output && !(zeroed && zeroed[loan->position - work->inputs.count])) {
      memset(loan->data, 0, loan->size);
    }
  }
  if (loan->array && !loan->is_written) PyArray_CLEARFLAGS(loan->array, NPY_ARRAY_WRITEABLE);
  return loan->array != NULL;
}

/* Our own host takes a new array as it is, in place of the output that it allocated. */
static bool hand_over(const Loan *loan, const MXShimWork *work, PyArrayObject *array) {
  return loan->is_output && work->run && work->run->is_call && PyArray_ISCARRAY(array) &&
         is_unshared(array) && replace_output((Call *)work->run, loan->position, array);
}

static bool is_kept(const Loan *loan) { return loan->array && Py_REFCNT(loan->array) > 1; }

bool loan_store(Loan *loan, Definition *definition, const MXShimWork *work, PyObject *value) {
  PyArrayObject *array = (PyArrayObject *)value;
  set_place(&definition->replaced, loan, array != loan->array);
  if (array == loan->array) return true;
  loan->is_stored = true;
  if (!loan->size) return true;
  if (value == Py_None) return memset(loan->data, 0, loan->size), true;
  if (!is_kept(loan) && hand_over(loan, work, array)) return true;
  if (PyArray_IS_C_CONTIGUOUS(array)) return memmove(loan->data, PyArray_DATA(array), loan->size);
  PyArrayObject *target = array_on(loan, loan->data);
  const bool ok = target && !PyArray_CopyInto(target, array);
  Py_XDECREF(target);
  return ok;
}

static bool write_back(const Loan *loan, const MXShimWork *work) {
  if (!loan->is_written || loan->is_lent || !loan->size) return true;
  if ((size_t)PyArray_NBYTES(loan->array) != loan->size) {
    PyErr_SetString(PyExc_ValueError, "an operator must not resize its arrays");
    return false;
  }
  if (loan->is_stored) { /* An output that was kept shows the result, however that was given. */
    return !is_kept(loan) || memcpy(PyArray_DATA(loan->array), loan->data, loan->size);
  }
  if (loan->is_large && has_spec((PyObject *)loan->array, loan->spec) &&
      hand_over(loan, work, loan->array)) {
    return true;
  }
  return memcpy(loan->data, PyArray_DATA(loan->array), loan->size);
}

static bool escaped(const Loan *loan) { return loan->is_lent && is_kept(loan); }

/* Has Python move the views of borrowed memory that the operator, or its traceback, still holds. */
MXSHIM_COLD static bool rescue(Loan *loans, int count, Kernel *kernel, const MXShimWork *work,
                               bool ok) {
  PyObject *failure = ok ? NULL : exception_take(), *arrays = PyList_New(0);
  for (int i = 0; arrays && i < count; i++) {
    if (escaped(loans + i) && PyList_Append(arrays, (PyObject *)loans[i].array)) Py_CLEAR(arrays);
  }
  const bool moved = arrays && succeeded(PyObject_CallMethod(
                                   (PyObject *)kernel->definition, "rescue", "OOO", arrays,
                                   kernel->instance ?: Py_None, failure ?: Py_None));
  Py_XDECREF(arrays);
  kernel->spoiled |= ok && !moved;
  /* A view that stays can at least keep the caller's array alive. */
  const Call *call = work->run && work->run->is_call ? (Call *)work->run : NULL;
  for (int i = 0; call && i < count; i++) {
    if (!escaped(loans + i) || PyArray_BASE(loans[i].array)) continue;
    const Operand *operand = call->operands + i;
    ((PyArrayObject_fields *)loans[i].array)->base = Py_NewRef(operand->copy ?: operand->owner);
  }
  if (failure) exception_restore(failure);
  return ok && moved;
}

bool loans_end(Loan *loans, int count, Kernel *kernel, const MXShimWork *work, bool ok) {
  Definition *definition = kernel->definition;
  bool any_escaped = false;
  for (Loan *loan = loans; loan < loans + count; loan++) {
    if (!loan->array) continue;
    any_escaped |= escaped(loan);
    if (ok && is_kept(loan)) set_place(&definition->kept, loan, true);
    if (ok && loan->is_large) set_place(&definition->tried, loan, true);
    if (is_kept(loan)) PyArray_CLEARFLAGS(loan->array, NPY_ARRAY_WRITEABLE);
    ok = ok && write_back(loan, work);
  }
  if (MXSHIM_RARELY(any_escaped)) ok = rescue(loans, count, kernel, work, ok);
  for (Loan *loan = loans; loan < loans + count; loan++) {
    PyArrayObject *array = loan->array;
    if (array && !loan->is_large && is_unshared(array) && PyArray_IS_C_CONTIGUOUS(array)) {
      slot_put(loan->spare, (PyObject *)array);
    } else {
      Py_XDECREF(array);
    }
  }
  return ok;
}

/* move_array(array, address, base): points it at other memory. It keeps any base that it has. */
PyObject *move_array(PyObject *Py_UNUSED(module), PyObject *args) {
  PyArrayObject_fields *array;
  unsigned long long address;
  PyObject *base;
  if (!PyArg_ParseTuple(args, "O!KO", &PyArray_Type, &array, &address, &base)) return NULL;
  array->data = (char *)address;
  if (!array->base) array->base = Py_NewRef(base);
  Py_RETURN_NONE;
}
