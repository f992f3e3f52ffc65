/* An operator under one set of load options, and finding or inferring its plan for a call. */
#include "python/ops/ops.h"

/* The budgets of an operator's two tables. */
enum { PLANS_BYTES = 2 << 20, SPELLINGS_BYTES = 64 << 10 };

/* Shapes come from `signature`, the key's own copy, as an array's may change without the GIL. */
static Plan *infer(const LoadedOp *op, const Call *call, const uint64_t *signature,
                   const Plan *last) {
  const int count = Py_MAX(call->num_inputs, 0);
  SCRATCH(MXShimSpec, specs, count);
  SCRATCH(int, storage, count);
  if (!specs || !storage) return NULL;
  for (int i = 0; i < count; i++) {
    specs[i] = call->operands[i].spec, storage[i] = call->operands[i].storage;
    specs[i].shape = (const int64_t *)signature + 1;
    signature += 1 + specs[i].ndim;
  }
  const MXShimPlan *like = last && last->attrs == call->attrs ? last->native : NULL;
  const MXShimQuery query = {op->native, op->options, PyBytes_AS_STRING(call->attrs),
                             PyBytes_GET_SIZE(call->attrs), call->gpu,
                             call->num_inputs < 0 ? NULL : specs,
                             call->has_sparse ? storage : NULL, count, like};
  MXShimPlan *native;
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = mxshim_plan_forward(&query, &native);
  Py_END_ALLOW_THREADS
  return status ? (explain(call), NULL) : plan_wrap(native, call);
}

NOINLINE static Plan *look_up(LoadedOp *op, Call *call, const Plan *last) {
  const size_t attrs_size = PyBytes_GET_SIZE(call->attrs);
  size_t length = words_for(attrs_size) + 2;
  for (int i = 0; i < call->num_inputs; i++) length += 1 + call->operands[i].spec.ndim;
  SCRATCH(uint64_t, words, length);
  if (!words) return NULL;
  uint64_t *next =
      put_bytes(words, call->num_inputs < 0, PyBytes_AS_STRING(call->attrs), attrs_size);
  /* A plan for a GPU has a launcher, which allocates through one library. */
  *next++ = call->gpu;
  *next++ = call->gpu >= 0 ? (uintptr_t)call->adapter : 0;
  const uint64_t *signature = next;
  for (int i = 0; i < call->num_inputs; i++) {
    const Operand *operand = call->operands + i;
    const MXShimSpec spec = operand->spec;
    *next++ = (uint64_t)spec.ndim << 16 | operand->storage << 8 | (uint8_t)spec.dtype;
    for (int axis = 0; axis < spec.ndim; axis++) *next++ = spec.shape[axis];
  }
  Key key = {words, length, 0};
  Plan *plan = NULL;
  LOCKED(op) plan = (Plan *)table_get(&op->plans, &key);
  if (plan || !(plan = infer(op, call, signature, last))) return plan;
  const size_t size = sizeof *plan + plan->native->size + attrs_size;
  LOCKED(op) {
    if (!table_put(&op->plans, &key, (PyObject *)plan, size)) Py_CLEAR(plan);
  }
  return plan;
}

static inline bool serves(const Plan *plan, const Call *call) {
  const MXShimPlan *native = plan->native;
  const int count = call->num_inputs;
  if (plan->attrs != call->attrs || native->num_inputs != count || call->gpu >= 0 ||
      call->has_sparse) {
    return false;
  }
  for (int i = 0; i < count; i++) {
    if (!mxshim_same_spec(call->operands[i].spec, mxshim_spec_at(native, i))) return false;
  }
  return true;
}

Plan *plan_for(LoadedOp *op, Latest *latest, Call *call) {
  if (call->gpu == MXSHIM_ANY_DEVICE) call->gpu = MXSHIM_ON_CPU;
  Plan *last = (Plan *)slot_take(&latest->plan);
  if (MXSHIM_USUALLY(last && serves(last, call))) return last;
  Plan *plan = look_up(op, call, last);
  if (last) slot_put(&latest->plan, (PyObject *)last);
  return plan;
}

void plan_done(Latest *latest, Plan *plan) {
  const MXShimPlan *native = plan->native;
  if (MXSHIM_USUALLY(native->has_specs && native->gpu < 0 && !native->is_sparse)) {
    slot_put(&latest->plan, (PyObject *)plan);
  } else {
    Py_DECREF(plan);
  }
}

/* plan(attrs, inputs, gpu=ANY_DEVICE): the inputs may be TensorSpecs, or None to ask for the arity
 * alone. A given `gpu` takes the place of theirs, and gives a plan that is only for reading. */
static PyObject *loaded_op_plan(PyObject *object, PyObject *args) {
  LoadedOp *self = (LoadedOp *)object;
  PyObject *attrs, *inputs;
  int gpu = MXSHIM_ANY_DEVICE;
  if (!PyArg_ParseTuple(args, "SO|i", &attrs, &inputs, &gpu)) return NULL;
  if (inputs != Py_None && !PyTuple_Check(inputs)) return PyErr_BadArgument(), NULL;
  Call call;
  call_start(&call, self->registration, attrs);
  call.num_inputs = inputs == Py_None ? -1 : PyTuple_GET_SIZE(inputs);
  Plan *plan = NULL;
  if (inputs == Py_None ||
      call_read(&call, PySequence_Fast_ITEMS(inputs), call.num_inputs, NEEDS_SPEC)) {
    if (gpu != MXSHIM_ANY_DEVICE) call.gpu = gpu, call.adapter = NULL;
    Latest *latest = self->latest + this_lane();
    if ((plan = plan_for(self, latest, &call))) plan_done(latest, (Plan *)Py_NewRef(plan));
  }
  call_end(&call);
  return (PyObject *)plan;
}

/* LoadedOp(registration, address of its MXShimOp, thread_safe, zero_outputs, alignment,
 * any_dtype) */
static PyObject *loaded_op_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  PyObject *registration;
  unsigned long long address;
  int thread_safe, zero_outputs, any_dtype;
  Py_ssize_t alignment;
  if (!PyArg_ParseTuple(args, "O!Kppnp", &PyTuple_Type, &registration, &address, &thread_safe,
                        &zero_outputs, &alignment, &any_dtype)) {
    return NULL;
  }
  LoadedOp *self = (LoadedOp *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->native = (const MXShimOp *)address;
  self->is_python = self->native->library->is_python;
  self->options = (MXShimOptions){thread_safe, !zero_outputs, alignment, any_dtype};
  self->registration = Py_NewRef(registration);
  self->plans.budget = PLANS_BYTES, self->spellings.budget = SPELLINGS_BYTES;
  return (PyObject *)self;
}

static int loaded_op_traverse(PyObject *object, visitproc visit, void *arg) {
  LoadedOp *self = (LoadedOp *)object;
  Py_VISIT(self->registration);
  if (!self->is_python) return 0; /* Its plans are in no cycle, and there may be thousands. */
  for (int lane = 0; lane < NUM_LANES; lane++) Py_VISIT(self->latest[lane].plan);
  return table_traverse(&self->plans, visit, arg);
}

static void loaded_op_dealloc(PyObject *object) {
  LoadedOp *self = (LoadedOp *)object;
  PyObject_GC_UnTrack(self);
  for (int lane = 0; lane < NUM_LANES; lane++) {
    Py_XDECREF(self->latest[lane].keywords);
    Py_XDECREF(self->latest[lane].plan);
  }
  table_clear(&self->plans);
  table_clear(&self->spellings);
  Py_DECREF(self->registration);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject LoadedOpType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.LoadedOp",
    .tp_basicsize = sizeof(LoadedOp),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = loaded_op_traverse,
    .tp_new = loaded_op_new,
    .tp_dealloc = loaded_op_dealloc,
    .tp_methods = (PyMethodDef[]){{"plan", loaded_op_plan, METH_VARARGS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        {"registration", T_OBJECT, offsetof(LoadedOp, registration), READONLY, NULL}, {0}},
};
