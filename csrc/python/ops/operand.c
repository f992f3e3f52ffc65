/* Reading what a caller gave as operands. C reads NumPy's arrays, the plain tensors of a library
 * that has DLPack's exchange table, and the usual sparse tensors. Anything else goes to its
 * adapter's Python methods. */
#include "python/ops/ops.h"

static inline int dtype_code(int type_number) {
  static const signed char codes_plus_one[NPY_HALF + 1] = {
      [NPY_FLOAT] = 1 + MXSHIM_FLOAT32, [NPY_DOUBLE] = 1 + MXSHIM_FLOAT64,
      [NPY_HALF] = 1 + MXSHIM_FLOAT16,  [NPY_UBYTE] = 1 + MXSHIM_UINT8,
      [NPY_INT] = 1 + MXSHIM_INT32,     [NPY_BYTE] = 1 + MXSHIM_INT8,
      [NPY_LONG] = 1 + MXSHIM_INT64,    [NPY_LONGLONG] = 1 + MXSHIM_INT64};
  return (unsigned)type_number <= NPY_HALF ? codes_plus_one[type_number] - 1 : -1;
}

static inline void read_array(Operand *operand, PyArrayObject *array) {
  operand->spec.shape = PyArray_DIMS(array);
  operand->spec.ndim = PyArray_NDIM(array);
  operand->spec.dtype = dtype_code(PyArray_TYPE(array));
  operand->data = PyArray_DATA(array);
  operand->layout = array;
  operand->flags = (PyArray_ISCARRAY_RO(array) ? CONTIGUOUS : 0) |
                   (PyArray_ISWRITEABLE(array) ? 0 : READ_ONLY);
}

static PyObject *adapters_by_type, *read_name, *describe_name;

bool operands_start(void) {
  return (adapters_by_type = PyDict_New()) && (read_name = PyUnicode_InternFromString("read")) &&
         (describe_name = PyUnicode_InternFromString("describe"));
}

/* No entry is ever replaced or removed, so a borrowed adapter lasts as long as the process. */
Adapter *adapter_for(PyObject *value) {
  PyObject *type = (PyObject *)Py_TYPE(value);
  PyObject *adapter = PyDict_GetItemWithError(adapters_by_type, type);
  if (adapter || PyErr_Occurred()) return (Adapter *)adapter;
  PyObject *made = PyObject_CallOneArg(hooks.choose_adapter, value);
  adapter = made ? PyDict_SetDefault(adapters_by_type, type, made) : NULL;
  Py_XDECREF(made);
  return (Adapter *)adapter;
}

static enum Read read_plain_tensor(Operand *operand, enum Need need) {
  const Adapter *adapter = operand->adapter;
  if (!exchange_read(operand)) return READ_UNUSUAL;
  if (need == NEEDS_SPEC) return READ_DONE;
  int truth = holds(adapter->is_lazy, operand->value);
  if (MXSHIM_RARELY(operand->spec.dtype == MXSHIM_FLOAT16) && need == NEEDS_PLAIN && !truth) {
    truth = holds(adapter->is_casting, NULL);
  }
  if (truth) return truth < 0 ? READ_FAILED : READ_UNUSUAL;
  if ((truth = holds(adapter->is_tracked, operand->value)) > 0) {
    truth = holds(adapter->is_tracking, NULL);
  }
  return truth < 0 ? READ_FAILED : truth ? READ_TRACKED : READ_DONE;
}

static PyObject *reading_of(const Operand *operand, enum Need need) {
  if (operand->adapter->is_sparse && need == NEEDS_DATA) {
    PyObject *fields = sparse_read(operand->value);
    if (fields || PyErr_Occurred()) return fields;
  }
  PyObject *const args[] = {(PyObject *)operand->adapter, operand->value};
  return PyObject_VectorcallMethod(need == NEEDS_SPEC ? describe_name : read_name, args, 2, NULL);
}

static bool take_reading(Operand *operand, PyObject *reading) {
  if (!(operand->held = reading)) return false;
  if (!PyTuple_Check(reading) || PyTuple_GET_SIZE(reading) != READING_SIZE ||
      !PyArray_Check(PyTuple_GET_ITEM(reading, READING_LAYOUT))) {
    return PyErr_BadArgument();
  }
  PyObject *const *fields = PySequence_Fast_ITEMS(reading);
  operand->owner = fields[READING_OWNER];
  operand->gpu = PyLong_AsLong(fields[READING_GPU]);
  operand->storage = PyLong_AsLong(fields[READING_STORAGE]);
  read_array(operand, (PyArrayObject *)fields[READING_LAYOUT]);
  if (PyObject_IsTrue(fields[READING_IS_COPY])) operand->flags |= IS_COPY;
  if (fields[READING_SHAPE] != Py_None) {
    operand->spec.shape = PyArray_DATA((PyArrayObject *)fields[READING_SHAPE]);
    operand->spec.ndim = PyArray_DIM((PyArrayObject *)fields[READING_SHAPE], 0);
  }
  return !PyErr_Occurred();
}

NOINLINE static enum Read read_other(Call *call, Operand *operand, enum Need need) {
  const int index = operand - call->operands;
  operand->spec = (MXShimSpec){0}; /* A message may describe an operand that could not be read. */
  const bool like_last = index && Py_IS_TYPE(operand->value, Py_TYPE(operand[-1].value));
  Adapter *adapter = operand->adapter =
      like_last ? operand[-1].adapter : adapter_for(operand->value);
  if (!adapter) return READ_FAILED;
  if (adapter->adopt && call->adapter && call->adapter != adapter) {
    if (need == NEEDS_PLAIN) return READ_UNUSUAL;
    return refuse(call, MXSHIM_TWO_LIBRARIES, index, 0);
  }
  if (adapter->adopt && !call->adapter) {
    const int reads_all = is_observing(adapter->reads_all);
    if (reads_all < 0) return READ_FAILED;
    call->adapter = adapter, call->python_reads = reads_all;
  }
  const enum Read read = call->python_reads ? READ_UNUSUAL : read_plain_tensor(operand, need);
  if (read == READ_DONE || read == READ_FAILED || need == NEEDS_PLAIN) return read;
  if (!take_reading(operand, reading_of(operand, need))) {
    return refuse_with_exception(call, MXSHIM_UNREADABLE, index);
  }
  call->has_sparse |= operand->storage != MXSHIM_DENSE;
  return READ_DONE;
}

static bool refuse_devices(const Call *call, int index) {
  int other = 0;
  while (call->operands[other].gpu != call->gpu) other++;
  return refuse(call, MXSHIM_TWO_DEVICES, index, other);
}

/* With NEEDS_PLAIN the result is the worst that any value gave, and only READ_DONE reads them. */
enum Read call_read(Call *call, PyObject *const *values, Py_ssize_t count, enum Need need) {
  const int first = call->count;
  if (first + count > call->capacity && !call_reserve(call, first + count)) return READ_FAILED;
  Operand *operand = call->operands + first;
  enum Read worst = READ_DONE;
  for (Py_ssize_t i = 0; i < count; i++, operand++) {
    PyObject *value = values[i];
    int gpu = MXSHIM_ON_CPU;
    operand_start(operand, value, gpu);
    call->count = first + i + 1;
    if (MXSHIM_USUALLY(PyArray_CheckExact(value) && need != NEEDS_PLAIN)) {
      read_array(operand, (PyArrayObject *)value);
    } else {
      const enum Read read = read_other(call, operand, need);
      if (read == READ_FAILED || read == READ_UNUSUAL) return read;
      worst = Py_MAX(worst, read);
      if ((gpu = operand->gpu) == MXSHIM_ANY_DEVICE) continue;
    }
    if (call->gpu != gpu && call->gpu != MXSHIM_ANY_DEVICE) return refuse_devices(call, first + i);
    call->gpu = gpu;
  }
  if (call->has_sparse && call->adapter) return refuse(call, MXSHIM_SPARSE_WITH_FOREIGN, 0, 0);
  return worst;
}

bool call_reserve(Call *call, Py_ssize_t count) {
  if (count <= call->capacity) return true;
  Operand *operands = count > INT_MAX ? NULL : PyMem_Malloc(count * sizeof *operands);
  if (!operands) return PyErr_NoMemory();
  memcpy(operands, call->operands, call->count * sizeof *operands);
  if (call->operands != call->on_stack) PyMem_Free(call->operands);
  call->operands = operands, call->capacity = count;
  return true;
}

void call_end(Call *call) {
  for (const Operand *operand = call->operands, *end = operand + call->count; operand < end;
       operand++) {
    Py_XDECREF(operand->held);
    if (MXSHIM_RARELY(operand->copy)) Py_DECREF(operand->copy);
  }
  if (MXSHIM_RARELY(call->operands != call->on_stack)) PyMem_Free(call->operands);
  if (MXSHIM_RARELY(call->run.sparse)) {
    PyMem_Free(call->run.sparse);
    sparse_outputs_end(call);
  }
}

/* The window owns nothing, and may be on a GPU's memory. */
PyArrayObject *operand_window(const Operand *operand) {
  if (operand->layout) return (PyArrayObject *)Py_NewRef(operand->layout);
  const MXShimSpec spec = operand->spec;
  npy_intp strides[MXSHIM_MAX_NDIM];
  for (int axis = 0; operand->strides && axis < spec.ndim; axis++) {
    strides[axis] = operand->strides[axis] * mxshim_item_size(spec.dtype);
  }
  return (PyArrayObject *)PyArray_NewFromDescr(
      &PyArray_Type, (PyArray_Descr *)Py_NewRef(dtypes[spec.dtype]), spec.ndim, spec.shape,
      operand->strides ? strides : NULL, operand->data, NPY_ARRAY_WRITEABLE, NULL);
}

#define HOOK(name) {#name, T_OBJECT, offsetof(Adapter, name), 0, NULL}

PyTypeObject AdapterType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Adapter",
    .tp_basicsize = sizeof(Adapter),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods = (PyMethodDef[]){{"use_exchange_table", exchange_use, METH_O, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        HOOK(is_lazy), HOOK(is_tracked), HOOK(is_tracking), HOOK(is_casting), HOOK(wrote),
        HOOK(reads_all), HOOK(adopt), HOOK(check_result),
        {"alignment", T_PYSSIZET, offsetof(Adapter, alignment), 0, NULL},
        {"is_sparse", T_BOOL, offsetof(Adapter, is_sparse), 0, NULL}, {0},
    },
};
