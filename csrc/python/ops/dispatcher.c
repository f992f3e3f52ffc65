/* The base of every callable operator and state: find the plan for a call's signature and replay
 * it, or hand the call to `self._miss(args, kwargs, key)`. In place of a plan there may be any
 * callable that takes `(state, *arrays)`. */
#include "python/fastcall.h"

#include <stddef.h>

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *plans;          /* {signature bytes: Plan}, which Python fills and bounds */
  unsigned long long scope; /* tells apart the dispatchers that share `plans` */
  PyObject *state;
  PyObject *last_key, *last_plan; /* the latest hit, which is found without hashing */
} Dispatcher;

static PyObject *dispatch(PyObject *object, PyObject *const *args, size_t flagged_count,
                          PyObject *keywords) {
  Dispatcher *self = (Dispatcher *)object;
  const Py_ssize_t num_positional = PyVectorcall_NARGS(flagged_count);
  Signature signature;
  if (!signature_read(&signature, self->scope, args, num_positional, keywords)) {
    return call_with_arguments(object, "_miss", Py_None, args, num_positional, keywords);
  }
  const Py_ssize_t size = signature.length * sizeof *signature.words;
  if (!self->last_key || PyBytes_GET_SIZE(self->last_key) != size ||
      memcmp(PyBytes_AS_STRING(self->last_key), signature.words, size)) {
    PyObject *key = PyBytes_FromStringAndSize((const char *)signature.words, size);
    if (!key) return NULL;
    PyObject *plan = PyDict_GetItem(self->plans, key);
    if (!plan) {
      PyObject *result = call_with_arguments(object, "_miss", key, args, num_positional, keywords);
      Py_DECREF(key);
      return result;
    }
    Py_XSETREF(self->last_key, key);
    Py_XSETREF(self->last_plan, Py_NewRef(plan));
  }
  PyObject *plan = Py_NewRef(self->last_plan); /* another thread may replace it during the call */
  PyObject *result = NULL;
  Owner *state;
  if (Py_TYPE(plan)->tp_base != &PlanType) {
    signature.arrays[0] = self->state;
    result = PyObject_Vectorcall(plan, signature.arrays, 1 + signature.num_arrays, NULL);
  } else if (owner_or_none(self->state, &state)) {
    result = plan_replay(plan, state, signature.arrays + 1, signature.num_arrays);
  }
  Py_DECREF(plan);
  return result;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  PyObject *plans, *state;
  unsigned long long scope;
  if (!PyArg_ParseTuple(args, "O!KO", &PyDict_Type, &plans, &scope, &state)) return NULL;
  Dispatcher *self = (Dispatcher *)alloc_vectorcallable(type);
  if (!self) return NULL;
  self->vectorcall = dispatch;
  self->plans = Py_NewRef(plans);
  self->scope = scope;
  self->state = Py_NewRef(state);
  return (PyObject *)self;
}

static PyObject *dispatcher_use_plans(PyObject *object, PyObject *plans) {
  Dispatcher *self = (Dispatcher *)object;
  if (!PyDict_Check(plans)) return PyErr_BadArgument(), NULL;
  Py_CLEAR(self->last_key);
  Py_SETREF(self->plans, Py_NewRef(plans));
  Py_RETURN_NONE;
}

static void dispatcher_dealloc(PyObject *object) {
  Dispatcher *self = (Dispatcher *)object;
  Py_XDECREF(self->state);
  Py_XDECREF(self->plans);
  Py_XDECREF(self->last_key);
  Py_XDECREF(self->last_plan);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = dispatcher_new,
    .tp_methods = (PyMethodDef[]){{"_use_plans", dispatcher_use_plans, METH_O, NULL}, {0}},
    .tp_dealloc = dispatcher_dealloc,
};
