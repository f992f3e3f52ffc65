/* Reading and making tensors through DLPack's C exchange table, which PyTorch offers. */
#include "python/ops/ops.h"

/* The layouts are those of DLPack 1.3. */
enum { MAJOR = 1, MINOR = 3, CPU = 1, CUDA = 2 };

typedef struct Managed {
  uint32_t major, minor;
  void *context;
  void (*destroy)(struct Managed *self);
  uint64_t flags;
  DLTensor tensor;
} Managed;

struct ExchangeTable {
  uint32_t major, minor;
  const struct ExchangeTable *older;
  void *allocate, *export_managed;
  int (*import_managed)(Managed *managed, PyObject **result);
  int (*describe)(PyObject *object, DLTensor *result);
};

static const DLDataType dl_types[MXSHIM_NUM_DTYPES] = {
    {2, 32, 1}, {2, 64, 1}, {2, 16, 1}, {1, 8, 1}, {0, 32, 1}, {0, 8, 1}, {0, 64, 1}};

/* use_exchange_table(types), which does nothing if the first of them has no table. */
PyObject *exchange_use(PyObject *object, PyObject *types) {
  Adapter *self = (Adapter *)object;
  if (!PyTuple_Check(types) || !PyTuple_GET_SIZE(types)) return PyErr_BadArgument(), NULL;
  PyObject *capsule =
      PyObject_GetAttrString(PyTuple_GET_ITEM(types, 0), "__dlpack_c_exchange_api__");
  const struct ExchangeTable *table =
      capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  PyErr_Clear();
  while (table && table->major != MAJOR) table = table->older;
  Py_XSETREF(self->plain_types, Py_NewRef(types));
  self->table = table && table->describe ? table : NULL;
  self->describe = self->table ? table->describe : NULL;
  Py_RETURN_NONE;
}

/* Only exact types count, as a subclass may give its tensors another meaning. */
static bool is_plain(const Adapter *adapter, PyObject *value) {
  for (Py_ssize_t i = 0; adapter->table && i < PyTuple_GET_SIZE(adapter->plain_types); i++) {
    if ((PyObject *)Py_TYPE(value) == PyTuple_GET_ITEM(adapter->plain_types, i)) return true;
  }
  return false;
}

bool exchange_read(Operand *operand) {
  DLTensor tensor;
  if (!is_plain(operand->adapter, operand->value)) return false;
  if (operand->adapter->describe(operand->value, &tensor)) return PyErr_Clear(), false;
  int dtype = 0;
  while (dtype < MXSHIM_NUM_DTYPES &&
         memcmp(dl_types + dtype, &tensor.dtype, sizeof tensor.dtype)) {
    dtype++;
  }
  const int device = tensor.device.device_type;
  if (dtype == MXSHIM_NUM_DTYPES || !tensor.data || (device != CPU && device != CUDA)) return false;
  operand->spec = (MXShimSpec){tensor.shape, tensor.ndim, dtype};
  operand->gpu = device == CPU ? MXSHIM_ON_CPU : tensor.device.device_id;
  operand->data = (char *)tensor.data + tensor.byte_offset;
  operand->strides = tensor.strides;
  bool contiguous = !((uintptr_t)operand->data & (mxshim_item_size(dtype) - 1));
  int64_t elements = 1;
  for (int axis = tensor.ndim; axis--; elements *= tensor.shape[axis]) {
    contiguous &= !tensor.strides || tensor.shape[axis] == 1 || tensor.strides[axis] == elements;
  }
  operand->flags = contiguous ? CONTIGUOUS : 0;
  return true;
}

static void free_managed(Managed *managed) { free(managed); }

/* One block holds the description and the data. The table's own allocator would make two tensors
 * for each one that it returns. */
PyObject *exchange_new(const Adapter *adapter, MXShimSpec spec, size_t size, size_t alignment,
                       void **data) {
  alignment = Py_MAX(alignment, 64); /* PyTorch's own tensors have this much. */
  Managed *managed = malloc(sizeof *managed + 2 * spec.ndim * sizeof(int64_t) + alignment + size);
  if (!managed) return PyErr_NoMemory();
  int64_t *shape = (int64_t *)(managed + 1), *strides = shape + spec.ndim;
  for (int64_t axis = spec.ndim, stride = 1; axis--; stride *= Py_MAX(shape[axis], 1)) {
    shape[axis] = spec.shape[axis], strides[axis] = stride;
  }
  *data = (void *)(((uintptr_t)(strides + spec.ndim) + alignment - 1) & -alignment);
  *managed = (Managed){MAJOR, MINOR, NULL, free_managed, 0,
                       {*data, {CPU, 0}, spec.ndim, dl_types[spec.dtype], shape, strides, 0}};
  PyObject *tensor;
  /* The import takes the block over, even if it fails. */
  return adapter->table->import_managed(managed, &tensor) ? NULL : tensor;
}
