/* Running a plan on a call's operands, whatever their library, storage or device. */
#include "python/ops/ops.h"

/* Larger outputs are NumPy's for every library, as those get huge pages and are recycled. */
enum { LARGEST_EXCHANGED = 1 << 18 };

/* The plan came from the inputs, so only out= can differ from it. */
NOINLINE static bool check_outputs(const Call *call) {
  const MXShimPlan *plan = call->plan->native;
  const int count = plan->num_inputs + plan->num_outputs;
  for (int i = plan->num_inputs; i < call->count; i++) {
    const Operand *operand = call->operands + i;
    if (operand->storage || operand->flags & IS_COPY) return refuse(call, MXSHIM_WRITES_COPY, i, 0);
  }
  for (int i = plan->num_inputs; plan->is_sparse && i < count; i++) {
    if (plan->storage[i]) return refuse(call, MXSHIM_SPARSE_OUT, i, 0);
  }
  if (call->count != count) return refuse(call, MXSHIM_OUT_COUNT, 0, 0);
  return check_like_plan(call, plan->num_inputs);
}

bool check_like_plan(const Call *call, int first) {
  for (int i = first; i < call->count; i++) {
    if (!mxshim_same_spec(call->operands[i].spec, mxshim_spec_at(call->plan->native, i))) {
      return refuse(call, MXSHIM_UNLIKE_PLAN, i, 0);
    }
  }
  return true;
}

/* Gives an output of the call's library, or one of NumPy's for it to adopt after the kernel. */
NOINLINE static PyObject *allocate_foreign(Call *call, Operand *output, bool *zeroed) {
  const MXShimPlan *plan = call->plan->native;
  const Adapter *adapter = call->adapter;
  const int index = output - call->operands;
  const size_t size = plan->sizes[index], alignment = plan->options.alignment;
  if (call->gpu >= 0) return launch_allocate(call, index - plan->num_inputs, &output->data);
  if (adapter->table && size <= LARGEST_EXCHANGED && !call->plan->is_python) {
    return exchange_new(adapter, output->spec, size, alignment, &output->data);
  }
  PyObject *dtype = (PyObject *)dtypes[output->spec.dtype];
  if (adapter->check_result && !succeeded(PyObject_CallOneArg(adapter->check_result, dtype))) {
    return refuse_with_exception(call, MXSHIM_UNFIT_RESULT, index), NULL;
  }
  output->flags |= TO_ADOPT;
  return allocate_numpy(output->spec, Py_MAX(alignment, (size_t)adapter->alignment), zeroed,
                        &output->data);
}

static bool add_outputs(Call *call, const MXShimPlan *plan, void **data, bool *zeroed) {
  const int first = plan->num_inputs, count = plan->num_outputs;
  if (first + count > call->capacity && !call_reserve(call, first + count)) return false;
  const bool staged = call->keep == MXSHIM_KEEP_COPIES;
  const bool wants_zeros = !staged && !plan->options.skip_zeroing;
  Operand *output = call->operands + first;
  for (int i = 0; i < count; i++, output++) {
    const MXShimSpec spec = mxshim_spec_at(plan, first + i);
    operand_start(output, NULL, call->gpu);
    output->spec = spec, output->flags = CONTIGUOUS | (staged ? STAGED : 0);
    call->count = first + i + 1;
    zeroed[i] = false, data[first + i] = NULL;
    /* The kernel asks for a sparse output's memory. */
    if (MXSHIM_RARELY(plan->is_sparse) && (output->storage = plan->storage[first + i])) continue;
    bool *is_zero = wants_zeros ? zeroed + i : NULL;
    PyObject *array = MXSHIM_RARELY(call->adapter)
                          ? allocate_foreign(call, output, is_zero)
                          : allocate_numpy(spec, plan->options.alignment, is_zero, &output->data);
    if (!(output->owner = output->held = array)) return false;
    data[first + i] = output->data;
  }
  call->run.zeroed = zeroed;
  return true;
}

bool replace_output(Call *call, int index, PyArrayObject *array) {
  Operand *output = call->operands + index;
  const size_t alignment = call->adapter && call->adapter->alignment ? call->adapter->alignment : 1;
  if (output->value || output->copy || (uintptr_t)PyArray_DATA(array) % alignment) return false;
  output->owner = (PyObject *)array, output->data = PyArray_DATA(array);
  Py_SETREF(output->held, Py_NewRef(array));
  return true;
}

static bool run_kernel(Call *call, const MXShimPlan *plan) {
  PyObject *owner = call->state;
  if (MXSHIM_RARELY(call->gpu >= 0) && !launch_begin(call, &owner)) return false;
  if (owner && !Py_IS_TYPE(owner, &OwnerType)) return PyErr_BadArgument();
  if (call->gpu >= 0 || call->sparse_outputs || call->workspace) call->run.allocate = serve_request;
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = mxshim_run_with(plan, owner ? ((Owner *)owner)->native : NULL, &call->run);
  Py_END_ALLOW_THREADS
  bool ok = !call->type || settle_requests(call, status);
  if (MXSHIM_RARELY(call->gpu >= 0)) ok = launch_check(call, status) && ok;
  if (ok && status) ok = explain(call);
  return ok;
}

/* The library of the operands hears of writes even after a failure, which may have made some. */
NOINLINE static bool report_writes(const Call *call) {
  bool ok = true;
  for (int i = 0; i < call->count; i++) {
    const Operand *operand = call->operands + i;
    if (!call->plan->native->written[i] || operand->adapter != call->adapter) continue;
    ok &= call_finally(call->adapter->wrote, &operand->value, 1);
  }
  return ok;
}

static PyObject *finish_output(Call *call, int output) {
  Operand *operand = call->operands + call->num_inputs + output;
  if (operand->value) return Py_NewRef(operand->value);
  if (operand->flags & TO_ADOPT) return PyObject_CallOneArg(call->adapter->adopt, operand->owner);
  if (operand->storage) operand->owner = operand->held = sparse_output_finish(call, output);
  return Py_XNewRef(operand->owner);
}

/* One output comes back bare, and any other number as a tuple. */
static PyObject *result_of(Call *call) {
  const int count = call->count - call->num_inputs;
  if (count == 1) return finish_output(call, 0);
  PyObject *result = PyTuple_New(count);
  for (int i = 0; result && i < count; i++) {
    PyObject *output = finish_output(call, i);
    if (output) PyTuple_SET_ITEM(result, i, output);
    else Py_CLEAR(result);
  }
  return result;
}

static PyObject *run_plan(Call *call) {
  const MXShimPlan *plan = call->plan->native;
  const int count = plan->num_inputs + plan->num_outputs;
  if (MXSHIM_RARELY(plan->is_sparse) && call->adapter) {
    return refuse(call, MXSHIM_SPARSE_RESULT_FOR_FOREIGN, 0, 0), NULL;
  }
  bool stages = call->keep == MXSHIM_KEEP_COPIES;
  if ((call->has_out && !check_outputs(call)) || !choose_staged(call, &stages)) return NULL;
  if (call->plan->leaks_unannounced && !plan_announce_leak(call->plan)) return NULL;

  SCRATCH(void *, data, count);
  SCRATCH(bool, zeroed, plan->num_outputs);
  if (!data || !zeroed) return NULL;
  for (int i = 0; i < call->count; i++) data[i] = call->operands[i].data;
  call->run.data = data;
  if (!call->has_out && !add_outputs(call, plan, data, zeroed)) return NULL;
  if (MXSHIM_RARELY(plan->is_sparse) &&
      !(sparse_list_indices(call) && sparse_outputs_start(call))) {
    return NULL;
  }

  if (MXSHIM_RARELY(call->gpu >= 0) && !launch_enter(call)) return NULL;
  bool ok = (MXSHIM_USUALLY(!stages) || stage(call, data)) && run_kernel(call, plan) &&
            (MXSHIM_USUALLY(!stages) || copy_back(call));
  if (MXSHIM_RARELY(plan->is_sparse)) ok = ok && sparse_write_indices(call);
  if (MXSHIM_RARELY(call->gpu >= 0)) ok &= launch_leave(call);
  if (MXSHIM_RARELY(call->adapter) && call->adapter->wrote && (call->has_out || plan->mutates)) {
    ok &= report_writes(call);
  }
  return ok ? result_of(call) : NULL;
}

/* A sparse input is kept as its Reading, whose indices are checked and in order. */
static PyObject *kept_operands(const Call *call) {
  PyObject *kept = PyList_New(call->count);
  for (int i = 0; kept && i < call->count; i++) {
    const Operand *operand = call->operands + i;
    PyObject *array = operand->copy ?: operand->owner;
    PyObject *item = operand->storage && operand->value
                         ? PyObject_CallMethod((PyObject *)operand->adapter, "kept", "OO",
                                               operand->held, array)
                         : Py_NewRef(array);
    if (item) PyList_SET_ITEM(kept, i, item);
    else Py_CLEAR(kept);
  }
  return kept;
}

NOINLINE static PyObject *run_and_keep(Call *call) {
  Plan *plan = call->plan;
  if (call->keep == MXSHIM_KEEP_FOR_PULLBACK) {
    if (mxshim_require_backward(plan->native)) return explain(call), NULL;
    call->keep = call->gpu < 0 ? MXSHIM_KEEP_OPERANDS : MXSHIM_KEEP_COPIES;
  }
  if (call->run.mode == MXSHIM_UNRECORDED) call->run.mode = MXSHIM_RECORDED;
  PyObject *new_state = NULL;
  if (plan->native->op->is_stateful && !call->state) {
    if (!(call->state = new_state = plan_new_state((PyObject *)plan, Py_False))) return NULL;
  }
  PyObject *result = run_plan(call), *kept = result ? kept_operands(call) : NULL;
  const bool has_turn = call->state && !new_state && !call->any_order;
  PyObject *state = !kept      ? NULL
                    : has_turn ? Py_BuildValue("OK", call->state, call->run.turn)
                               : Py_NewRef(call->state ?: Py_None);
  PyObject *adapter = (PyObject *)call->adapter ?: Py_None;
  PyObject *record = state ? PyTuple_Pack(5, result, plan, state, kept, adapter) : NULL;
  Py_XDECREF(state);
  Py_XDECREF(result);
  Py_XDECREF(kept);
  Py_XDECREF(new_state);
  return record;
}

PyObject *replay(Call *call) {
  return MXSHIM_RARELY(call->keep) ? run_and_keep(call) : run_plan(call);
}
