/* Running a Python operator's forward or backward. */
#include "python/provider/served.h"

static PyObject *forward_name, *backward_name, *collect_name, *training_name;

PyObject *keywords_for(const Kernel *kernel) {
  PyObject *given = PyTuple_GET_ITEM(kernel->settings, SETTINGS_GIVEN);
  if (PyTuple_GET_ITEM(kernel->settings, SETTINGS_SHARED) == Py_True) return Py_NewRef(given);
  return PyObject_CallMethod((PyObject *)kernel->definition, "unshared", "O", given);
}

static PyObject *refuse_with(const Kernel *kernel, const char *method) {
  succeeded(PyObject_CallMethod((PyObject *)kernel->definition, method, NULL));
  return NULL;
}

/* The call's own word comes first, then the attribute, and then whether it is recorded. */
static PyObject *training_of(const Kernel *kernel, const MXShimRun *run) {
  const int mode = run ? run->mode : MXSHIM_UNRECORDED;
  if (mode >= MXSHIM_NOT_TRAINING) return mode == MXSHIM_TRAINING ? Py_True : Py_False;
  PyObject *attribute = PyTuple_GET_ITEM(kernel->settings, SETTINGS_TRAINING);
  if (attribute != Py_None) return attribute;
  if (!run && !kernel->definition->has_training_default) {
    return refuse_with(kernel, "refuse_unknown_mode");
  }
  return mode == MXSHIM_RECORDED || kernel->definition->trains_by_default ? Py_True : Py_False;
}

/* `args[0]` is free for the instance. */
static PyObject *call_forward(const Kernel *kernel, const MXShimWork *work, PyObject **args,
                              int count) {
  const Definition *definition = kernel->definition;
  if (kernel->instance && !definition->takes_training) {
    args[0] = kernel->instance;
    return PyObject_VectorcallMethod(forward_name, args, count + 1, NULL);
  }
  PyObject *keywords = kernel->instance ? PyDict_New() : keywords_for(kernel), *result = NULL;
  if (keywords && definition->takes_training) {
    PyObject *training = training_of(kernel, work->run);
    Py_SETREF(keywords, training ? PyDict_Copy(keywords) : NULL);
    if (keywords && PyDict_SetItem(keywords, training_name, training)) Py_CLEAR(keywords);
  }
  PyObject *function = !keywords          ? NULL
                       : kernel->instance ? PyObject_GetAttr(kernel->instance, forward_name)
                                          : definition->target;
  if (function) result = PyObject_VectorcallDict(function, args + 1, count, keywords);
  if (kernel->instance) Py_XDECREF(function);
  Py_XDECREF(keywords);
  return result;
}

/* `args[-1]` and `args[0]` are free for a function's definition and settings. */
static PyObject *call_backward(const Kernel *kernel, PyObject **args, int count) {
  args[-1] = (PyObject *)kernel->definition, args[0] = kernel->instance ?: kernel->settings;
  const int extra = kernel->instance ? 0 : 1;
  return PyObject_VectorcallMethod(backward_name, args - extra, count + 1 + extra, NULL);
}

static PyObject *list_of(const Loan *loans, int count) {
  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++) {
    PyList_SET_ITEM(list, i, Py_NewRef((PyObject *)loans[i].array ?: Py_None));
  }
  return list;
}

static bool still_holds(PyObject *list, const Loan *loans, int count) {
  bool same = !list || PyList_GET_SIZE(list) == count;
  for (int i = 0; list && same && i < count; i++) {
    same = PyList_GET_ITEM(list, i) == (PyObject *)loans[i].array;
  }
  return same;
}

/* Has Python check and convert whatever else the operator gave. The lists may be NULL. */
NOINLINE static PyObject *collect(const Kernel *kernel, const MXShimWork *work, const Loan *loans,
                                  PyObject *result, PyObject *inputs, PyObject *outputs) {
  const int in = work->inputs.count, out = work->outputs.count;
  PyObject *specs = PyList_New(out), *given = specs ? list_of(loans, in + out) : NULL;
  for (int i = 0; given && i < out; i++) {
    const MXShimSpec spec = loans[in + i].spec;
    PyObject *shape = shape_tuple(spec);
    PyObject *pair = shape ? PyTuple_Pack(2, shape, dtypes[spec.dtype]) : NULL;
    Py_XDECREF(shape);
    if (pair) PyList_SET_ITEM(specs, i, pair);
    else Py_CLEAR(given);
  }
  PyObject *const args[] = {(PyObject *)kernel->definition, kernel->settings,
                            work->is_forward ? Py_True : Py_False, result, given,
                            inputs ?: Py_None, outputs ?: Py_None, specs};
  PyObject *values = given ? PyObject_VectorcallMethod(collect_name, args, 8, NULL) : NULL;
  Py_XDECREF(specs);
  Py_XDECREF(given);
  return values;
}

/* Calls forward(inputs, outputs) or backward(out_grads, inputs, outputs, in_grads), or a function
 * that takes no outputs, and stores the results. */
static bool call_and_store(const Kernel *kernel, const MXShimWork *work, Loan *loans) {
  Definition *definition = kernel->definition;
  const int in = work->inputs.count, out = work->outputs.count, grads = (in - out) / 2;
  const int *sizes = work->is_forward ? (int[]){in, out} : (int[]){grads, out, grads, out};
  const bool takes_lists = definition->takes_lists;
  const int count = !takes_lists ? in : work->is_forward ? 2 : 4;
  SCRATCH(PyObject *, room, count + 2);
  if (!room) return false;
  PyObject **args = room + 2;
  int made = 0;
  for (int start = 0; made < count; start += takes_lists ? sizes[made] : 1, made++) {
    args[made] = takes_lists ? list_of(loans + start, sizes[made]) : Py_NewRef(loans[start].array);
    if (!args[made]) break;
  }
  PyObject *result = made < count       ? NULL
                     : work->is_forward ? call_forward(kernel, work, args - 1, count)
                                        : call_backward(kernel, args - 1, count);
  PyObject *values = NULL;
  bool wrote = false;
  if (result) {
    PyObject *inputs = takes_lists && work->is_forward ? args[0] : NULL;
    PyObject *outputs = takes_lists ? args[count - 1] : NULL;
    const bool is_plain = still_holds(inputs, loans, in);
    wrote = is_plain && result == Py_None && outputs && still_holds(outputs, loans + in, out);
    if (!wrote && !(is_plain && out == 1 && has_spec(result, loans[in].spec))) {
      values = collect(kernel, work, loans, result, inputs, outputs);
      Py_SETREF(result, Py_XNewRef(values ? Py_None : NULL));
    }
  }
  while (made--) Py_DECREF(args[made]);
  bool ok = result;
  for (int i = 0; ok && i < out; i++) {
    Loan *loan = loans + in + i;
    PyObject *returned = values ? PyList_GET_ITEM(values, i) : result;
    ok = loan_store(loan, definition, work, wrote ? (PyObject *)loan->array : returned);
  }
  Py_XDECREF(values);
  Py_XDECREF(result);
  return ok;
}

static bool run_with_gil(Kernel *kernel, const MXShimWork *work) {
  const int in = work->inputs.count, count = in + work->outputs.count;
  PyObject *mutated = PyTuple_GET_ITEM(kernel->settings, SETTINGS_MUTATED);
  const int num_flags = work->is_forward ? PyBytes_GET_SIZE(mutated) : 0;
  if (kernel->spoiled) return refuse_with(kernel, "refuse_spoiled_state");
  SCRATCH(Loan, loans, count);
  if (!loans || Py_EnterRecursiveCall(" in an operator")) return false; /* C's frames are large. */
  Caches *caches = kernel->definition->caches + this_lane();
  int made = 0;
  bool ok = true;
  while (ok && made < count) {
    const bool is_mutated = made < num_flags && PyBytes_AS_STRING(mutated)[made];
    if (!(ok = loan_describe(loans + made, caches, work, made, is_mutated))) break;
    if (made < in || kernel->definition->takes_lists) {
      ok = loan_begin(loans + made, kernel->definition, work);
    }
    made++;
  }
  ok = loans_end(loans, made, kernel, work, ok && call_and_store(kernel, work, loans));
  Py_LeaveRecursiveCall();
  return ok;
}

static int run(void *kernel, const MXShimWork *work) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  return finish(run_with_gil(kernel, work), gil);
}

static int run_stateless(const MXShimRequest *request, const MXShimWork *work) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  Kernel kernel;
  bool ok = kernel_for(request, &kernel);
  if (ok && kernel.definition->stateful) ok = refuse_with(&kernel, "refuse_stateless_call");
  return kernel_finish(&kernel, ok && run_with_gil(&kernel, work), gil);
}

static int knows_thread(void) { return PyGILState_GetThisThreadState() != NULL; }

/* serve(listed) takes the definitions that hosts can list, and gives an MXShimServer's address. */
static PyObject *serve(PyObject *Py_UNUSED(module), PyObject *listed) {
  static const MXShimServer server = {
      infer_arity, infer_mutated, infer_dtypes,  infer_shapes, state_create,
      run,         run_stateless, state_destroy, knows_thread};
  if (!PyList_Check(listed)) return PyErr_BadArgument(), NULL;
  Py_XSETREF(listed_definitions, Py_NewRef(listed));
  return PyLong_FromVoidPtr((void *)&server);
}

bool add_provider(PyObject *module) {
  static PyMethodDef functions[] = {
      {"serve", serve, METH_O, "Take the listed definitions, and give the server's address."},
      {"instance_at", instance_at, METH_O, "Give the Python object of a state."},
      {"move_array", move_array, METH_VARARGS, "Point an array at other memory."},
      {0},
  };
  return intern(&forward_name, "forward") && intern(&backward_name, "backward") &&
         intern(&collect_name, "collect") && intern(&training_name, "training") &&
         !PyModule_AddType(module, &DefinitionType) && !PyModule_AddFunctions(module, functions);
}
