/* Replaying a plan on other libraries' arrays that need no help. Python gets every other call. */
#include "python/fastcall.h"

#include <stddef.h>

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  Plan *plan;
  /* For a GPU, a Launch. For the CPU, bytes with the outputs' DLDataTypes, or with none of them if
   * Python is to allocate. None leaves it all to Python. */
  PyObject *engine;
  /* `finish(state, tensors)` takes ordinary tensors when C cannot do all. */
  PyObject *finish;
  /* The framework's own functions, or None. The call is `otherwise`'s if any of `observers()` is
   * true, or `is_lazy(tensor)`, or both `is_tracked(tensor)` and `is_tracking()`. */
  PyObject *observers, *is_lazy, *is_tracked, *is_tracking, *wrote;
  PyObject *otherwise;
} Shortcut;

/* 1, 0, or -1 for an error. */
static int holds(PyObject *test, PyObject *tensor) {
  if (test == Py_None) return 0;
  PyObject *answer = PyObject_Vectorcall(test, &tensor, tensor != NULL, NULL);
  const int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(answer);
  return truth;
}

static int needs_python(const Shortcut *self, PyObject *const *tensors, int count) {
  int truth = 0;
  for (Py_ssize_t i = 0; !truth && i < PyTuple_GET_SIZE(self->observers); i++) {
    truth = holds(PyTuple_GET_ITEM(self->observers, i), NULL);
  }
  for (int i = 0; !truth && i < count; i++) {
    if ((truth = holds(self->is_tracked, tensors[i])) > 0) truth = holds(self->is_tracking, NULL);
    if (!truth) truth = holds(self->is_lazy, tensors[i]);
  }
  return truth;
}

/* NULL unless a kernel can read the tensor where it lies. */
static void *contiguous_data(const DLTensor *tensor, size_t alignment) {
  int64_t stride = 1;
  for (int i = tensor->ndim; tensor->strides && i--; stride *= tensor->shape[i]) {
    if (tensor->shape[i] != 1 && tensor->strides[i] != stride) return NULL;
  }
  const uintptr_t data = (uintptr_t)tensor->data + tensor->byte_offset;
  return data & ((alignment - 1) | (tensor->dtype.bits / 8 - 1)) ? NULL : (void *)data;
}

static bool writes_overlap(const Plan *plan, void *const *data, const size_t *sizes, int count) {
  for (int i = 0; i < count; i++) {
    for (int j = 0; is_written(plan, i) && j < count; j++) {
      if (i != j && overlap(data[i], sizes[i], data[j], sizes[j])) return true;
    }
  }
  return false;
}

static PyObject *replay(const Shortcut *self, int type, PyObject *const *args, int count,
                        void **data) {
  Owner *state;
  if (!owner_or_none(args[0], &state)) return NULL;
  const MXShimPlan *plan = self->plan->native;
  const int in = plan->num_inputs, out = plan->num_outputs;
  const DLDataType *dtypes = (DLDataType *)PyBytes_AS_STRING(self->engine);
  PyObject *outputs[out + 1];
  for (int i = 0; i < out; i++) {
    outputs[i] = count > in ? Py_NewRef(args[1 + in + i])
                            : exchange_new(type, plan, i, dtypes[i], data + in + i);
    if (!outputs[i]) return result_of(outputs, i, false);
  }
  size_t sizes[out + 1];
  MXShimCall call = {.data = data, .to_zero = bytes_to_zero(self->plan, sizes)};
  const int status = plan_enter(self->plan, state, &call);
  if (status) raise_status((PyObject *)self->plan, status, call.failed_in);
  return result_of(outputs, out, !status);
}

/* (state, *tensors), whose shapes, dtypes and device are known to match the plan. */
static PyObject *shortcut_call(PyObject *object, PyObject *const *args, size_t flagged_count,
                               PyObject *keywords) {
  Shortcut *self = (Shortcut *)object;
  const MXShimPlan *plan = self->plan->native;
  const int in = plan->num_inputs, out = plan->num_outputs;
  const int count = PyVectorcall_NARGS(flagged_count) - 1;
  if (count != in && count != in + out) return PyErr_BadArgument(), NULL;
  void *data[in + out + 1];
  size_t sizes[in + out + 1];
  PyObject *written[in + out + 1];
  int type = 0, ready = 0, num_written = 0;
  bool fit = true;
  for (DLTensor tensor; ready < count; ready++) {
    if (!(type = exchange_read(args[1 + ready], &tensor)) || !tensor.data) break;
    fit &= (data[ready] = contiguous_data(&tensor, plan->host.alignment)) != NULL;
    sizes[ready] = tensor.dtype.bits / 8;
    for (int i = 0; i < tensor.ndim; i++) sizes[ready] *= tensor.shape[i];
    if (is_written(self->plan, ready)) written[num_written++] = args[1 + ready];
  }
  const int detour = !type || ready < count || needs_python(self, args + 1, count);
  if (PyErr_Occurred()) return NULL;
  if (detour) return PyObject_Vectorcall(self->otherwise, args, flagged_count, keywords);

  const bool on_cpu = PyBytes_Check(self->engine);
  if (!fit || self->engine == Py_None ||
      (on_cpu && count < in + out && !PyBytes_GET_SIZE(self->engine)) ||
      (num_written && writes_overlap(self->plan, data, sizes, count))) {
    PyObject *tensors = tuple_of(args + 1, count);
    PyObject *result =
        tensors ? PyObject_CallFunctionObjArgs(self->finish, args[0], tensors, NULL) : NULL;
    Py_XDECREF(tensors);
    return result;
  }
  const bool tells = num_written && self->wrote != Py_None;
  PyObject *told = tells ? tuple_of(written, num_written) : NULL;
  if (tells && !told) return NULL;
  PyObject *result = on_cpu ? replay(self, type, args, count, data)
                            : launch_replay(self->engine, args[0], args + 1, count, data);
  if (told && !call_finally(self->wrote, &told, 1)) Py_CLEAR(result);
  Py_XDECREF(told);
  return result;
}

#define SHORTCUT_FIELDS(DO) \
  DO(plan); DO(engine); DO(finish); DO(observers); DO(is_lazy); DO(is_tracked); DO(is_tracking); \
  DO(wrote); DO(otherwise)

static PyObject *shortcut_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Shortcut given;
  if (!PyArg_ParseTuple(args, "O!OOO!(OOOO)O", &PlanType, &given.plan, &given.engine,
                        &given.finish, &PyTuple_Type, &given.observers, &given.is_lazy,
                        &given.is_tracked, &given.is_tracking, &given.wrote, &given.otherwise)) {
    return NULL;
  }
  Shortcut *self = (Shortcut *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = shortcut_call;
  SHORTCUT_FIELDS(KEEP_FIELD);
  return (PyObject *)self;
}

static int shortcut_traverse(PyObject *self, visitproc visit, void *arg) {
#define VISIT(field) Py_VISIT(((Shortcut *)self)->field)
  SHORTCUT_FIELDS(VISIT);
  return 0;
}

static void shortcut_dealloc(PyObject *object) {
  Shortcut *self = (Shortcut *)object;
  PyObject_GC_UnTrack(self);
  SHORTCUT_FIELDS(DROP_FIELD);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject ShortcutType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Shortcut",
    .tp_basicsize = sizeof(Shortcut),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Shortcut, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = shortcut_new,
    .tp_traverse = shortcut_traverse,
    .tp_dealloc = shortcut_dealloc,
};
