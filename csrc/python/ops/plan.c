/* A plan as a Python object: its backward, its states, and running it on given arrays. */
#include "python/ops/ops.h"

Plan *plan_wrap(MXShimPlan *native, const Call *call) {
  Plan *self = PyObject_GC_New(Plan, &PlanType);
  if (!self) return mxshim_plan_free(native), NULL;
  const MXShimOp *op = native->op;
  *self = (Plan){self->ob_base, native, Py_NewRef(call->registration), Py_NewRef(call->attrs),
                 .is_python = op->library->is_python};
  /* A Python operator's code may refer to the operator, and so to its plans. */
  if (self->is_python) PyObject_GC_Track(self);
  self->leaks_unannounced = op->is_stateful && !op->library->entries._opCallDestroyOpState;
  if (native->gpu >= 0 && call->adapter) {
    self->launcher = PyObject_CallFunctionObjArgs(hooks.launcher, self, call->adapter, NULL);
    if (!self->launcher) Py_CLEAR(self);
  }
  return self;
}

static int plan_traverse(PyObject *object, visitproc visit, void *arg) {
  Py_VISIT(((Plan *)object)->registration);
  Py_VISIT(((Plan *)object)->backward);
  return 0;
}

static void plan_dealloc(PyObject *object) {
  Plan *self = (Plan *)object;
  PyObject_GC_UnTrack(self);
  mxshim_plan_free(self->native);
  Py_DECREF(self->registration);
  Py_DECREF(self->attrs);
  Py_XDECREF(self->backward);
  Py_XDECREF(self->launcher);
  Py_XDECREF(self->inputs);
  Py_XDECREF(self->outputs);
  PyObject_GC_Del(self);
}

/* The operands say which storage the gradients have. With none, all is dense. */
static Plan *backward_for(Plan *forward, const Call *call) {
  const MXShimPlan *native = forward->native;
  const int count = native->num_inputs + 2 * native->num_outputs;
  SCRATCH(int, storage, count);
  if (!storage) return NULL;
  for (int i = 0; i < count; i++) storage[i] = i < call->count ? call->operands[i].storage : 0;
  LOCKED(forward) {
    Plan *known = forward->backward;
    if (known && !memcmp(known->native->storage, storage, count * sizeof *storage)) {
      return (Plan *)Py_NewRef(known);
    }
  }
  MXShimPlan *backward;
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = mxshim_plan_backward(native, storage, &backward);
  Py_END_ALLOW_THREADS
  Plan *plan = status ? (explain(call), NULL) : plan_wrap(backward, call);
  if (!plan) return NULL;
  LOCKED(forward) Py_XSETREF(forward->backward, (Plan *)Py_NewRef(plan));
  return plan;
}

static void start_on(Call *call, Plan *plan) {
  call_start(call, plan->registration, plan->attrs);
  call->plan = plan;
  call->num_inputs = plan->native->num_inputs;
  call->is_backward = plan->native->is_backward;
}

/* The operands were not what the plan came from, so all of them are checked against it. */
static PyObject *replay_if_like(Call *call) {
  const MXShimPlan *plan = call->plan->native;
  if (call->gpu == MXSHIM_ANY_DEVICE) call->gpu = plan->gpu;
  call->has_out = call->count > plan->num_inputs;
  if (call->gpu != plan->gpu || (call->gpu >= 0 && !call->plan->launcher) || !plan->has_specs ||
      call->count != plan->num_inputs + call->has_out * plan->num_outputs) {
    return refuse(call, MXSHIM_UNLIKE_PLAN, 0, 0), NULL;
  }
  return check_like_plan(call, 0) ? replay(call) : NULL;
}

/* run(state, arrays, keep=KEEP_NOTHING, workspace=None). The arrays may include the outputs. */
static PyObject *plan_run(PyObject *self, PyObject *args) {
  Call call;
  start_on(&call, (Plan *)self);
  PyObject *state, *arrays, *result = NULL;
  if (!PyArg_ParseTuple(args, "OO!|iO", &state, &PyTuple_Type, &arrays, &call.keep,
                        &call.workspace)) {
    return NULL;
  }
  call.state = state == Py_None ? NULL : state;
  if (call_read(&call, PySequence_Fast_ITEMS(arrays), PyTuple_GET_SIZE(arrays), NEEDS_DATA)) {
    result = replay_if_like(&call);
  }
  call_end(&call);
  return result;
}

/* run_backward(state, *gradients, *inputs, *outputs) */
static PyObject *plan_run_backward(PyObject *object, PyObject *const *args, Py_ssize_t count) {
  Plan *self = (Plan *)object, *backward = NULL;
  if (count < 1) return PyErr_BadArgument(), NULL;
  Call call;
  start_on(&call, self);
  call.state = args[0] == Py_None ? NULL : args[0];
  if (PyTuple_Check(args[0]) && !PyArg_ParseTuple(args[0], "OK", &call.state, &call.run.turn)) {
    return NULL;
  }
  call.is_backward = true, call.num_inputs = count - 1;
  PyObject *result = NULL;
  if (call_read(&call, args + 1, count - 1, NEEDS_DATA) && (backward = backward_for(self, &call))) {
    call.plan = backward;
    result = replay_if_like(&call);
  }
  call_end(&call);
  Py_XDECREF(backward);
  return result;
}

static PyObject *plan_dense_backward(PyObject *self, PyObject *Py_UNUSED(arguments)) {
  Call call;
  start_on(&call, (Plan *)self);
  return (PyObject *)backward_for((Plan *)self, &call);
}

bool plan_announce_leak(Plan *self) {
  return !atomic_exchange(&self->leaks_unannounced, false) ||
         succeeded(PyObject_CallOneArg(hooks.warn_of_leak, self->registration));
}

static PyObject *plan_fail(PyObject *self, PyObject *Py_UNUSED(arguments)) {
  Call call;
  start_on(&call, (Plan *)self);
  return explain(&call), NULL;
}

/* new_owner(any_shape) */
static PyObject *plan_new_owner(PyObject *object, PyObject *any_shape) {
  Plan *self = (Plan *)object;
  if (self->leaks_unannounced && !plan_announce_leak(self)) return NULL;
  MXShimOwner *state;
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = mxshim_state_new(self->native, any_shape == Py_True, &state);
  Py_END_ALLOW_THREADS
  return status ? plan_fail(object, NULL) : owner_wrap(state, object);
}

/* new_state(any_shape). On a GPU the Owner needs a holder, which orders and awaits its kernels. */
PyObject *plan_new_state(PyObject *self, PyObject *any_shape) {
  PyObject *launcher = ((Plan *)self)->launcher;
  return launcher ? PyObject_CallMethod(launcher, "_new_state", "OO", self, any_shape)
                  : plan_new_owner(self, any_shape);
}

static PyObject *specs_of(Plan *self, PyObject **cached, int first, int count) {
  LOCKED(self) {
    if (*cached) return Py_NewRef(*cached);
  }
  PyObject *specs = PyTuple_New(self->native->has_specs ? count : 0);
  for (int i = 0; specs && i < PyTuple_GET_SIZE(specs); i++) {
    const MXShimSpec spec = mxshim_spec_at(self->native, first + i);
    PyObject *shape = shape_tuple(spec);
    PyObject *pair = shape ? Py_BuildValue("NO", shape, dtypes[spec.dtype]) : NULL;
    if (pair) PyTuple_SET_ITEM(specs, i, pair);
    else Py_CLEAR(specs);
  }
  if (!specs) return NULL;
  LOCKED(self) Py_XSETREF(*cached, Py_NewRef(specs));
  return specs;
}

#define GETTER(name, expression)                                           \
  static PyObject *get_##name(PyObject *object, void *Py_UNUSED(unused)) { \
    Plan *self = (Plan *)object;                                           \
    const MXShimPlan *plan = self->native;                                 \
    return expression;                                                     \
  }
GETTER(inputs, specs_of(self, &self->inputs, 0, plan->num_inputs))
GETTER(outputs, specs_of(self, &self->outputs, plan->num_inputs, plan->num_outputs))
GETTER(num_outputs, PyLong_FromLong(plan->num_outputs))
GETTER(mutated, PyBytes_FromStringAndSize((char *)plan->written, plan->num_inputs))
GETTER(gpu, plan->gpu < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(plan->gpu))
GETTER(phase, PyUnicode_FromString(plan->is_backward ? "backward" : "forward"))
GETTER(is_sparse, PyBool_FromLong(plan->is_sparse))
GETTER(alignment, PyLong_FromSize_t(plan->options.alignment))

static PyObject *plan_output_storage(PyObject *self, PyObject *number) {
  const MXShimPlan *plan = ((Plan *)self)->native;
  const long output = PyLong_AsLong(number);
  if (output == -1 && PyErr_Occurred()) return NULL;
  const bool exists = 0 <= output && output < plan->num_outputs;
  return PyLong_FromLong(exists ? plan->storage[plan->num_inputs + output] : MXSHIM_DENSE);
}

#define GET(field) {.name = #field, .get = get_##field}
#define MEMBER(name) {#name, T_OBJECT, offsetof(Plan, name), READONLY, NULL}

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = plan_traverse,
    .tp_dealloc = plan_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"run", plan_run, METH_VARARGS, NULL},
        {"run_backward", FASTCALL(plan_run_backward), NULL},
        {"dense_backward", plan_dense_backward, METH_NOARGS, NULL},
        {"new_owner", plan_new_owner, METH_O, NULL},
        {"new_state", plan_new_state, METH_O, NULL},
        {"output_storage", plan_output_storage, METH_O, NULL},
        {"_fail", plan_fail, METH_NOARGS, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        GET(inputs), GET(outputs), GET(num_outputs), GET(mutated), GET(gpu), GET(phase),
        GET(is_sparse), GET(alignment), {0},
    },
    .tp_members = (PyMemberDef[]){MEMBER(registration), MEMBER(attrs), MEMBER(launcher), {0}},
};
