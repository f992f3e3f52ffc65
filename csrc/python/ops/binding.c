/* A binding is an operator with its attributes, and perhaps a state. It is the base of every
 * callable operator, state and wrapper, and each call of one starts here. */
#include "python/ops/ops.h"

#include <numpy/arrayscalars.h>

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  LoadedOp *op; /* set again only by a pickle that refers to itself, before any call */
  PyObject *attrs;
  PyObject *state; /* these two are NULL if it has no state */
  Plan *creator;
  /* A framework's wrapper has these two. Its results are the adapter's, and it leaves a call to
   * `self._detour` while any observer is true, or unless the inputs are all plain and untracked. */
  Adapter *adapter;
  PyObject *observers;
  char any_order; /* its state's backward is right after later forwards too */
} Binding;

/* Gives what keeps the arrays of out= alive, as another thread could change a list. */
NOINLINE static PyObject *read_out(Call *call, PyObject *out) {
  const bool several = PyTuple_Check(out) || PyList_Check(out);
  PyObject *held = several ? PySequence_Tuple(out) : Py_NewRef(out);
  call->has_out = true;
  if (held && !call_read(call, several ? PySequence_Fast_ITEMS(held) : &held,
                         several ? PyTuple_GET_SIZE(held) : 1, NEEDS_DATA)) {
    Py_CLEAR(held);
  }
  return held;
}

static PyObject *plan_and_replay(Call *call, LoadedOp *op, Latest *latest) {
  Plan *plan = call->plan = plan_for(op, latest, call);
  if (!plan) return NULL;
  PyObject *result = NULL;
  if (call->creator && call->creator->native->gpu != call->gpu) {
    refuse(call, MXSHIM_STATE_DEVICE, 0, 0);
  } else {
    result = replay(call);
  }
  plan_done(latest, plan);
  return result;
}

/* `_detour(inputs, keywords, are_plain)` */
NOINLINE static PyObject *detour(Binding *self, bool are_plain, PyObject *const *args,
                                 Py_ssize_t count, PyObject *keywords) {
  PyObject *flag = are_plain ? Py_True : Py_False;
  return call_with_arguments((PyObject *)self, "_detour", flag, args, count, keywords);
}

NOINLINE static PyObject *refuse_keywords(Binding *self, PyObject *keywords,
                                          PyObject *const *values) {
  return call_with_arguments((PyObject *)self->op, "refuse_on_state", NULL, values, 0, keywords);
}

/* Reads the `training=` of a call on a state, and gives whether that is its only attribute. */
NOINLINE static bool read_mode(const Binding *self, PyObject *keywords, PyObject *const *values,
                               Py_ssize_t num_attributes, char *mode) {
  const Py_ssize_t at = find_keyword(keywords, "training");
  if (at < 0 || num_attributes > 1 || !takes_training_keyword(self->op->native)) return false;
  PyObject *value = values[at];
  if (value == Py_None) return true;
  if (!PyLong_Check(value) && !PyArray_IsScalar(value, Bool)) return false;
  *mode = PyObject_IsTrue(value) ? MXSHIM_TRAINING : MXSHIM_NOT_TRAINING;
  return true;
}

static inline PyObject *call_binding(Binding *self, int keep, enum Need need, PyObject *const *args,
                                     Py_ssize_t count, PyObject *keywords) {
  const Py_ssize_t out = keywords ? find_keyword(keywords, "out") : -1;
  const Py_ssize_t num_attributes = keywords ? PyTuple_GET_SIZE(keywords) - (out >= 0) : 0;
  char mode = MXSHIM_UNRECORDED;
  if (num_attributes && self->state &&
      !read_mode(self, keywords, args + count, num_attributes, &mode)) {
    return refuse_keywords(self, keywords, args + count);
  }
  if (out >= 0 && need == NEEDS_PLAIN) return detour(self, false, args, count, keywords);
  LoadedOp *op = self->op;
  Latest *latest = op->latest + this_lane();
  PyObject *attrs = self->attrs, *holder = NULL;
  if (num_attributes && !self->state) {
    attrs = attrs_of_keywords(op, latest, attrs, keywords, args + count, out, &holder);
  }
  if (!attrs) return NULL;
  Call call;
  call_start(&call, op->registration, attrs);
  call.state = self->state, call.creator = self->creator, call.adapter = self->adapter;
  call.keep = keep, call.num_inputs = count, call.any_order = self->any_order, call.run.mode = mode;
  PyObject *outputs = NULL, *result = NULL;
  const enum Read read = call_read(&call, args, count, need);
  if (read == READ_DONE) {
    const bool has_out = out >= 0 && args[count + out] != Py_None;
    if (!has_out || (outputs = read_out(&call, args[count + out]))) {
      result = plan_and_replay(&call, op, latest);
    }
  } else if (read != READ_FAILED) {
    result = detour(self, read == READ_TRACKED, args, count, keywords);
  }
  call_end(&call);
  Py_XDECREF(outputs);
  if (holder) attrs_done(latest, holder);
  return result;
}

/* All that is not marked NOINLINE becomes one function, which spares a small call six frames. */
__attribute__((flatten)) static PyObject *binding_call(PyObject *object, PyObject *const *args,
                                                       size_t flagged_count, PyObject *keywords) {
  Binding *self = (Binding *)object;
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  for (Py_ssize_t i = 0; self->observers && i < PyTuple_GET_SIZE(self->observers); i++) {
    const int observed = is_observing(PyTuple_GET_ITEM(self->observers, i));
    if (observed) return observed < 0 ? NULL : detour(self, false, args, count, keywords);
  }
  const enum Need need = self->observers ? NEEDS_PLAIN : NEEDS_DATA;
  return call_binding(self, MXSHIM_KEEP_NOTHING, need, args, count, keywords);
}

/* Calls `definition.recorded(state, kept, by_vjp, inputs)`. A bare Binding is a framework's own,
 * and runs on copies of what it mutates, so its inputs are given as None. */
NOINLINE static bool tell_of_record(PyObject *self, PyObject *definition, PyObject *record,
                                    int keep, PyObject *const *args, Py_ssize_t count) {
  PyObject *inputs = Py_IS_TYPE(self, &BindingType) ? Py_NewRef(Py_None) : tuple_of(args, count);
  const bool ok = inputs && succeeded(PyObject_CallMethod(
                                definition, "recorded", "OOiO", PyTuple_GET_ITEM(record, 2),
                                PyTuple_GET_ITEM(record, 3), keep == MXSHIM_KEEP_FOR_PULLBACK,
                                inputs));
  Py_XDECREF(inputs);
  return ok;
}

/* _run(keep, *inputs, **keywords): a call that takes no detour for its observers or its inputs. */
static PyObject *binding_run(PyObject *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords) {
  if (count < 1 || !PyLong_Check(args[0])) return PyErr_BadArgument(), NULL;
  const int keep = PyLong_AsLong(args[0]);
  PyObject *result = call_binding((Binding *)self, keep, NEEDS_DATA, args + 1, count - 1, keywords);
  PyObject *listener = result && keep ? listener_of(((Binding *)self)->op->native) : NULL;
  if (listener && !tell_of_record(self, listener, result, keep, args + 1, count - 1)) {
    Py_CLEAR(result);
  }
  return result;
}

static void *unless_none(PyObject *object) { return object == Py_None ? NULL : Py_NewRef(object); }

/* Binding(op, attrs, state, creator, adapter, observers) */
static PyObject *binding_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  PyObject *op, *attrs, *state = Py_None, *creator = Py_None, *adapter = Py_None;
  PyObject *observers = Py_None;
  if (!PyArg_ParseTuple(args, "O!S|OOOO", &LoadedOpType, &op, &attrs, &state, &creator, &adapter,
                        &observers)) {
    return NULL;
  }
  Binding *self = (Binding *)alloc_vectorcallable(type);
  if (!self) return NULL;
  *self = (Binding){self->ob_base, binding_call, (LoadedOp *)Py_NewRef(op), Py_NewRef(attrs),
                    unless_none(state), unless_none(creator), unless_none(adapter),
                    unless_none(observers), false};
  return (PyObject *)self;
}

static int binding_traverse(PyObject *object, visitproc visit, void *arg) {
  Py_VISIT(((Binding *)object)->op);
  Py_VISIT(((Binding *)object)->creator);
  return 0;
}

static void binding_dealloc(PyObject *object) {
  Binding *self = (Binding *)object;
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->state);
  Py_XDECREF(self->creator);
  Py_XDECREF(self->op);
  Py_XDECREF(self->attrs);
  Py_XDECREF(self->adapter);
  Py_XDECREF(self->observers);
  Py_TYPE(self)->tp_free(self);
}

#define MEMBER(name, type, flags) {"_" #name, type, offsetof(Binding, name), flags, NULL}

PyTypeObject BindingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Binding",
    .tp_basicsize = sizeof(Binding),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_HAVE_GC,
    .tp_traverse = binding_traverse,
    .tp_vectorcall_offset = offsetof(Binding, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = binding_new,
    .tp_dealloc = binding_dealloc,
    .tp_methods = (PyMethodDef[]){{"_run", FASTCALL(binding_run) | METH_KEYWORDS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(op, T_OBJECT, 0), MEMBER(attrs, T_OBJECT, READONLY),
        MEMBER(state, T_OBJECT, READONLY), MEMBER(creator, T_OBJECT, READONLY),
        MEMBER(any_order, T_BOOL, 0), {0},
    },
};
