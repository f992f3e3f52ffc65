/* Replaying a plan on NumPy arrays whose shapes and dtypes are known to match it. Arrays that a
 * kernel cannot use where they lie are copied. If it writes to any of those, the call goes to
 * `self._stage(state, arrays, unfit)`. */
#include "python/fastcall.h"

static size_t bytes_of(PyArrayObject *array) {
  return size_in_bytes(PyArray_DESCR(array), PyArray_NDIM(array), PyArray_DIMS(array));
}

static bool has_kernel_layout(PyArrayObject *array, size_t alignment) {
  return PyArray_ISCARRAY_RO(array) && is_aligned(array, alignment); /* native-endian, too */
}

/* Arrays of another layout are replaced by copies, so they are in nobody's way. */
static bool can_be_written(PyArrayObject *const *arrays, Py_ssize_t count, Py_ssize_t index,
                           size_t alignment) {
  PyArrayObject *array = arrays[index];
  if (!PyArray_ISWRITEABLE(array)) return false;
  const size_t size = bytes_of(array);
  for (Py_ssize_t i = 0; i < count; i++) {
    PyArrayObject *other = arrays[i];
    if (i != index && overlap(PyArray_DATA(array), size, PyArray_DATA(other), bytes_of(other)) &&
        has_kernel_layout(other, alignment)) {
      return false;
    }
  }
  return true;
}

/* Whether the kernel can be given array `index` itself. */
static inline bool fits(const Plan *self, PyObject *const *objects, Py_ssize_t count,
                        Py_ssize_t index) {
  PyArrayObject *const *arrays = (PyArrayObject *const *)objects;
  const size_t alignment = self->native->host.alignment;
  return has_kernel_layout(arrays[index], alignment) &&
         (!is_written(self, index) || can_be_written(arrays, count, index, alignment));
}

/* Bytes with a flag for each array. */
static PyObject *unfit(PyObject *self, PyObject *const *arrays, Py_ssize_t count) {
  PyObject *flags = PyBytes_FromStringAndSize(NULL, count);
  for (Py_ssize_t i = 0; flags && i < count; i++) {
    PyBytes_AS_STRING(flags)[i] = !fits((Plan *)self, arrays, count, i);
  }
  return flags;
}

static PyObject *stage(PyObject *self, Owner *state, PyObject *const *arrays, Py_ssize_t count) {
  static PyObject *name;
  if (!intern(&name, "_stage")) return NULL;
  PyObject *tuple = tuple_of(arrays, count), *flags = tuple ? unfit(self, arrays, count) : NULL;
  PyObject *owner = state ? (PyObject *)state : Py_None;
  PyObject *result =
      flags ? PyObject_CallMethodObjArgs(self, name, owner, tuple, flags, NULL) : NULL;
  Py_XDECREF(tuple);
  Py_XDECREF(flags);
  return result;
}

static PyObject *plan_empty_like(PyObject *self, PyObject *object) {
  if (!PyArray_Check(object)) return PyErr_BadArgument(), NULL;
  PyArrayObject *array = (PyArrayObject *)object;
  PyArray_Descr *dtype = PyArray_DescrFromType(PyArray_TYPE(array));
  if (!dtype) return NULL;
  PyObject *result = array_new(dtype, PyArray_NDIM(array), PyArray_DIMS(array),
                               ((Plan *)self)->native->host.alignment, false);
  Py_DECREF(dtype);
  return result;
}

static PyObject *replay_with_copies(PyObject *self, Owner *state, PyObject *const *given,
                                    Py_ssize_t count) {
  PyObject *arrays[count], *result = NULL;
  Py_ssize_t ready = 0;
  for (; ready < count; ready++) {
    PyObject *array = given[ready];
    if (fits((Plan *)self, given, count, ready)) {
      arrays[ready] = Py_NewRef(array);
    } else if (is_written((Plan *)self, ready)) {
      break;
    } else if (!(arrays[ready] = plan_empty_like(self, array)) ||
               PyArray_CopyInto((PyArrayObject *)arrays[ready], (PyArrayObject *)array)) {
      Py_XDECREF(arrays[ready]);
      break;
    }
  }
  if (ready == count) result = plan_replay(self, state, arrays, count);
  const bool declined = ready < count && !PyErr_Occurred();
  while (ready) Py_DECREF(arrays[--ready]);
  return declined ? stage(self, state, given, count) : result;
}

int plan_enter(Plan *self, Owner *state, MXShimCall *call) {
  /* Libraries cache on version IDs, and nothing tells us whether an array has changed. */
  static size_t next_version = 1;
  call->first_version = next_version;
  next_version += call->count = self->native->num_inputs + self->native->num_outputs;
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = api->invoke(self->native, state ? state->native : NULL, call);
  Py_END_ALLOW_THREADS
  return status;
}

PyObject *plan_replay(PyObject *object, Owner *state, PyObject *const *given, Py_ssize_t count) {
  Plan *self = (Plan *)object;
  const MXShimPlan *plan = self->native;
  const int in = plan->num_inputs, out = plan->num_outputs;
  for (Py_ssize_t i = 0; i < count; i++) {
    if (!fits(self, given, count, i)) return replay_with_copies(object, state, given, count);
  }

  PyObject *operands[in + out + 1], **outputs = operands + in;
  void *data[in + out + 1];
  size_t sizes[out + 1];
  const bool allocate = count == in, zero = plan->host.zero_outputs;
  for (int i = 0; i < in; i++) data[i] = PyArray_DATA((PyArrayObject *)(operands[i] = given[i]));
  for (int ready = 0; ready < out; ready++) {
    const int i = in + ready;
    outputs[ready] =
        allocate ? array_new((PyArray_Descr *)PyTuple_GET_ITEM(self->out_dtypes, ready),
                             plan->ndims[i], plan->shapes[i], plan->host.alignment, zero)
                 : Py_NewRef(given[i]);
    if (!outputs[ready]) return result_of(outputs, ready, false);
    data[i] = PyArray_DATA((PyArrayObject *)outputs[ready]);
  }

  MXShimCall call = {.data = data, .holders = (void **)operands,
                     .to_zero = allocate ? NULL : bytes_to_zero(self, sizes)};
  const int status = plan_enter(self, state, &call);
  if (status) raise_status(object, status, call.failed_in);
  return result_of(outputs, out, !status);
}

static bool are_operands(PyObject *self, PyObject *const *arrays, Py_ssize_t count) {
  const MXShimPlan *plan = ((Plan *)self)->native;
  bool ok = count == plan->num_inputs || count == plan->num_inputs + plan->num_outputs;
  for (Py_ssize_t i = 0; ok && i < count; i++) ok = PyArray_Check(arrays[i]);
  return ok || PyErr_BadArgument();
}

static PyObject *plan_run(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  Owner *state;
  if (!are_operands(self, args + 1, count - 1) || !owner_or_none(args[0], &state)) return NULL;
  return plan_replay(self, state, args + 1, count - 1);
}

static PyObject *plan_unfit(PyObject *self, PyObject *const *arrays, Py_ssize_t count) {
  return are_operands(self, arrays, count) ? unfit(self, arrays, count) : NULL;
}

static PyObject *plan_create_state(PyObject *self, PyObject *Py_UNUSED(arguments)) {
  MXShimOwner *state;
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = api->create_state(((Plan *)self)->native, &state);
  Py_END_ALLOW_THREADS
  return status ? raise_status(self, status, MXSHIM_IN_CREATOR) : owner_wrap(state, self);
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  unsigned long long address;
  PyObject *out_dtypes, *mutated;
  if (!PyArg_ParseTuple(args, "KO!S", &address, &PyTuple_Type, &out_dtypes, &mutated)) return NULL;
  if (!address) return PyErr_NoMemory();
  Plan *self = (Plan *)type->tp_alloc(type, 0);
  if (!self) {
    api->plan_free((MXShimPlan *)address);
    return NULL;
  }
  self->native = (MXShimPlan *)address;
  self->out_dtypes = Py_NewRef(out_dtypes);
  self->mutated = Py_NewRef(mutated);
  return (PyObject *)self;
}

static void plan_dealloc(PyObject *object) {
  Plan *self = (Plan *)object;
  api->plan_free(self->native);
  Py_DECREF(self->out_dtypes);
  Py_DECREF(self->mutated);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = plan_new,
    .tp_dealloc = plan_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"run", FASTCALL(plan_run), NULL},
        {"invoke", FASTCALL(plan_invoke), NULL},
        {"unfit", FASTCALL(plan_unfit), NULL},
        {"empty_like", plan_empty_like, METH_O, NULL},
        {"create_state", plan_create_state, METH_NOARGS, NULL},
        {0},
    },
};
