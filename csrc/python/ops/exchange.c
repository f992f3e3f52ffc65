/* Reading and making other libraries' arrays: through DLPack's C exchange table, which PyTorch
 * offers, or through a few attributes, as CuPy has none. */
#include "python/fastcall.h"

/* The layouts are those of DLPack 1.3. */
enum { MAJOR = 1, MINOR = 3, CPU = 1, CUDA = 2 };

typedef struct Managed {
  uint32_t major, minor;
  void *context;
  void (*destroy)(struct Managed *self);
  uint64_t flags;
  DLTensor tensor;
} Managed;

typedef struct Table {
  uint32_t major, minor;
  const struct Table *older;
  void *allocate, *export_managed;
  int (*import_managed)(Managed *managed, PyObject **result);
  int (*describe)(PyObject *object, DLTensor *result);
} Table;

/* Exact types only: a subclass may give its tensors another meaning. Numbered from 1. */
static struct {
  PyTypeObject *type;
  const Table *table;
  PyObject *read; /* without a table: gives the address, GPU, dtype, shape, and if contiguous */
} *known;
static unsigned num_known;

/* exchange(type, read=None) */
PyObject *exchange_register(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *type, *read = NULL;
  if (!PyArg_ParseTuple(args, "O!|O", &PyType_Type, &type, &read)) return NULL;
  PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
  const Table *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  PyErr_Clear();
  while (table && table->major != MAJOR) table = table->older;
  if (!read && !(table && table->describe)) Py_RETURN_FALSE;
  void *larger = PyMem_Realloc(known, (num_known + 2) * sizeof *known);
  if (!larger) return PyErr_NoMemory();
  known = larger;
  known[++num_known].type = (PyTypeObject *)Py_NewRef(type);
  known[num_known].table = table;
  known[num_known].read = Py_XNewRef(read);
  Py_RETURN_TRUE;
}

/* Enough to tell dtypes apart, and contiguous arrays from the rest, whose strides it makes zero. */
static bool read_attributes(PyObject *read, PyObject *object, DLTensor *tensor) {
  static int64_t dims[MXSHIM_MAX_NDIM], zeros[MXSHIM_MAX_NDIM];
  const int collecting = PyGC_Disable(); /* a finalizer could free what our caller has borrowed */
  PyObject *facts = PyObject_CallOneArg(read, object), *shape;
  if (collecting) PyGC_Enable();
  unsigned long long address;
  int gpu, contiguous;
  PyArray_Descr *dtype;
  const bool ok = facts &&
                  PyArg_ParseTuple(facts, "KiO!O!p", &address, &gpu, &PyArrayDescr_Type, &dtype,
                                   &PyTuple_Type, &shape, &contiguous) &&
                  PyTypeNum_ISNUMBER(dtype->type_num) && PyArray_ISNBO(dtype->byteorder) &&
                  PyTuple_GET_SIZE(shape) <= MXSHIM_MAX_NDIM;
  if (ok) {
    *tensor = (DLTensor){(void *)address, {CUDA, gpu}, PyTuple_GET_SIZE(shape),
                         {dtype->type_num, 8 * PyDataType_ELSIZE(dtype), 1},
                         dims, contiguous ? NULL : zeros, 0};
    for (int i = 0; i < tensor->ndim; i++) dims[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, i));
  }
  Py_XDECREF(facts);
  return ok;
}

int exchange_read(PyObject *object, DLTensor *tensor) {
  int number = num_known;
  while (number && known[number].type != Py_TYPE(object)) number--;
  if (!number) return 0;
  PyObject *read = known[number].read;
  const Table *table = known[number].table;
  if (read ? read_attributes(read, object, tensor) : !table->describe(object, tensor)) {
    return number;
  }
  PyErr_Clear();
  return 0;
}

/* window(array type, dtype, tensor): an array on the tensor's memory, which holds nothing. */
PyObject *exchange_window(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  if (count != 3 || !PyType_Check(args[0]) || !PyArray_DescrCheck(args[1])) {
    return PyErr_BadArgument(), NULL;
  }
  int number = num_known;
  while (number && !PyObject_TypeCheck(args[2], known[number].type)) number--;
  if (!number || known[number].read) return PyErr_BadArgument(), NULL;
  DLTensor tensor;
  if (known[number].table->describe(args[2], &tensor)) return NULL;
  npy_intp strides[tensor.ndim + 1];
  for (int i = 0; tensor.strides && i < tensor.ndim; i++) {
    strides[i] = tensor.strides[i] * (tensor.dtype.bits / 8);
  }
  static _Alignas(64) char nowhere; /* for an empty tensor; given NULL, NumPy would allocate */
  return PyArray_NewFromDescr((PyTypeObject *)args[0], (PyArray_Descr *)Py_NewRef(args[1]),
                              tensor.ndim, tensor.shape, tensor.strides ? strides : NULL,
                              tensor.data ? (char *)tensor.data + tensor.byte_offset : &nowhere,
                              NPY_ARRAY_WRITEABLE, NULL);
}

static void free_managed(Managed *managed) { free(managed); }

/* One block holds the description and the data. The table's own allocator would make two tensors
 * for each one that it returns. */
PyObject *exchange_new(int type, const MXShimPlan *plan, int output, DLDataType dtype,
                       void **data) {
  const int ndim = plan->ndims[plan->num_inputs + output];
  const int64_t *dims = plan->shapes[plan->num_inputs + output];
  const size_t alignment = Py_MAX(plan->host.alignment, 64); /* PyTorch's own is 64 */
  size_t size = dtype.bits / 8;
  for (int i = 0; i < ndim; i++) size *= dims[i];
  Managed *managed = malloc(sizeof *managed + 2 * ndim * sizeof *dims + alignment + size);
  if (!managed) return PyErr_NoMemory();
  int64_t *shape = (int64_t *)(managed + 1), *strides = shape + ndim;
  for (int64_t i = ndim, stride = 1; i--; stride *= Py_MAX(dims[i], 1)) {
    shape[i] = dims[i], strides[i] = stride;
  }
  *data = (void *)(((uintptr_t)(strides + ndim) + alignment - 1) & -alignment);
  *managed = (Managed){MAJOR, MINOR, NULL, free_managed, 0,
                       {*data, {CPU, 0}, ndim, dtype, shape, strides, 0}};
  PyObject *tensor;
  return known[type].table->import_managed(managed, &tensor) ? NULL : tensor; /* which takes it */
}
