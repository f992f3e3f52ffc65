/* New arrays for results.
 *
 * malloc hands large blocks back to the system, and a loop would then spend more on page faults
 * than on its kernels. So a few freed blocks are kept, of sizes that have been freed before. */
#include "python/threads.h"

enum { SMALLEST_KEPT = 1 << 18, MOST_KEPT = 1 << 28, SLOTS = 8 };

/* Newest first. A slot with no block only remembers a size. The recycler's lock guards these, and
 * NumPy allocates and frees only on a thread that may call Python. */
static struct Slot {
  void *block;
  size_t size;
} slots[SLOTS];
static PyObject *recycler;
static PyDataMemAllocator numpys;

static void give_back(struct Slot *slot) {
  if (slot->block) numpys.free(numpys.ctx, slot->block, slot->size);
  slot->block = NULL;
}

/* Gives a kept block of this size, or NULL. Unless `takes`, the answer is only a hint. */
static void *kept_block(size_t size, bool takes) {
  void *block = NULL;
  LOCKED(recycler) {
    for (struct Slot *slot = slots; !block && slot < slots + SLOTS; slot++) {
      if (slot->size == size && (block = slot->block) && takes) slot->block = NULL;
    }
  }
  return block;
}

/* After a failure, every kept block goes back, for the sake of the caller's next try. */
static void *or_give_all_back(void *block) {
  if (block) return block;
  LOCKED(recycler) {
    for (int i = 0; i < SLOTS; i++) give_back(slots + i);
  }
  return NULL;
}

static void *take(void *context, size_t size) {
  return kept_block(size, true) ?: or_give_all_back(numpys.malloc(context, size));
}

static void *take_zeroed(void *context, size_t count, size_t size) {
  return or_give_all_back(numpys.calloc(context, count, size));
}

static void keep_locked(void *block, size_t size) {
  bool recurs = false;
  int last = SLOTS - 1; /* the slot to do without: an empty one for this size, or else the oldest */
  for (int i = 0; i < SLOTS; i++) {
    recurs |= slots[i].size == size;
    if (slots[i].size == size && !slots[i].block) last = i;
  }
  give_back(slots + last);
  memmove(slots + 1, slots, last * sizeof *slots);
  slots[0] = (struct Slot){block, size};
  if (!recurs || size > MOST_KEPT) give_back(slots);
  size_t total = 0;
  for (int i = 0; i < SLOTS; i++) {
    if (slots[i].block && (total += slots[i].size) > MOST_KEPT) give_back(slots + i);
  }
}

static void keep(void *Py_UNUSED(context), void *block, size_t size) {
  LOCKED(recycler) keep_locked(block, size);
}

bool make_recycler(void) {
  static PyDataMem_Handler handler = {.name = "mxshim", .version = 1};
  const PyDataMem_Handler *usual = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
  numpys = usual->allocator;
  handler.allocator = (PyDataMemAllocator){numpys.ctx, take, take_zeroed, numpys.realloc, keep};
  return (recycler = PyCapsule_New(&handler, "mem_handler", NULL));
}

NOINLINE static PyObject *large_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                                      bool zero) {
  PyObject *ours = recycler, *theirs = PyDataMem_GetHandler();
  if (!theirs) return NULL;
  Py_DECREF(theirs);
  /* A program's own allocator stays. Ours is current only if there was no memory to undo that. */
  const bool swap = theirs == PyDataMem_DefaultHandler || theirs == ours;
  if (swap && !(theirs = PyDataMem_SetHandler(ours))) return NULL;
  Py_INCREF(dtype);
  PyObject *array =
      zero ? PyArray_Zeros(ndim, shape, dtype, 0) : PyArray_Empty(ndim, shape, dtype, 0);
  if (!swap) return array;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  ours = PyDataMem_SetHandler(PyDataMem_DefaultHandler);
  Py_DECREF(theirs);
  if (!array) PyErr_Restore(type, value, traceback);
  if (!ours) Py_CLEAR(array);
  Py_XDECREF(ours);
  return array;
}

static inline PyObject *plain_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                                    size_t size, bool *zeroed) {
  /* A large block that is new comes from the system, whose pages start as zeros. */
  const bool is_large = MXSHIM_RARELY(size >= SMALLEST_KEPT);
  const bool zero = zeroed && (*zeroed = is_large && !kept_block(size, false));
  if (is_large) return large_array(dtype, ndim, shape, zero);
  Py_INCREF(dtype);
  return PyArray_SimpleNewFromDescr(ndim, shape, dtype);
}

NOINLINE static PyObject *overaligned_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                                            npy_intp size, size_t alignment, bool *zeroed) {
  size += alignment;
  PyArray_Descr *bytes = PyArray_DescrFromType(NPY_UINT8);
  PyObject *block = plain_array(bytes, 1, &size, size, zeroed);
  Py_DECREF(bytes);
  if (!block) return NULL;
  char *data = PyArray_DATA((PyArrayObject *)block);
  data += -(uintptr_t)data & (alignment - 1);
  Py_INCREF(dtype);
  PyObject *array =
      PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, data, NPY_ARRAY_CARRAY, NULL);
  if (!array) Py_DECREF(block);
  else if (PyArray_SetBaseObject((PyArrayObject *)array, block)) Py_CLEAR(array);
  return array;
}

PyObject *array_new(PyArray_Descr *dtype, int ndim, const npy_intp *shape, size_t alignment,
                    bool *zeroed) {
  npy_intp size = PyDataType_ELSIZE(dtype);
  for (int axis = 0; axis < ndim; axis++) size *= shape[axis];
  if (alignment <= _Alignof(max_align_t)) { /* what NumPy's default allocator gives */
    PyObject *array = plain_array(dtype, ndim, shape, size, zeroed);
    if (!array || !((uintptr_t)PyArray_DATA((PyArrayObject *)array) & (alignment - 1))) {
      return array;
    }
    Py_DECREF(array);
  }
  return overaligned_array(dtype, ndim, shape, size, alignment, zeroed);
}

/* new_array(shape, dtype, alignment, zero) */
PyObject *array_for_python(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *sizes;
  PyArray_Descr *dtype;
  Py_ssize_t alignment;
  int zero;
  if (!PyArg_ParseTuple(args, "OO!np", &sizes, &PyArrayDescr_Type, &dtype, &alignment, &zero)) {
    return NULL;
  }
  npy_intp shape[MXSHIM_MAX_NDIM];
  const int ndim = PyArray_IntpFromSequence(sizes, shape, MXSHIM_MAX_NDIM);
  if (ndim < 0) return NULL;
  npy_intp room = NPY_MAX_INTP / 16; /* so that no size wraps round */
  for (int i = 0; i < ndim && i < MXSHIM_MAX_NDIM; i++) room /= shape[i] ? shape[i] : 1;
  if (ndim > MXSHIM_MAX_NDIM || room <= 0) return PyErr_NoMemory();
  bool zeroed = false;
  PyArrayObject *array =
      (PyArrayObject *)array_new(dtype, ndim, shape, alignment, zero ? &zeroed : NULL);
  if (array && zero && !zeroed) memset(PyArray_DATA(array), 0, PyArray_NBYTES(array));
  return (PyObject *)array;
}

PyObject *data_address(PyObject *Py_UNUSED(module), PyObject *array) {
  if (!PyArray_Check(array)) return PyErr_BadArgument(), NULL;
  return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}
