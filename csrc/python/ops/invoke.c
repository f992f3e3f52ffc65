/* Calls whose kernels ask Python for memory. */
#include "python/fastcall.h"

static int take_answer(PyObject *answer, int service, void **pointers) {
  if (!answer) return MXSHIM_RAISED;
  const bool sparse = service == MXSHIM_ALLOC_SPARSE;
  const int status = answer == Py_None ? MXSHIM_NOT_OFFERED : MXSHIM_OK;
  unsigned long long addresses[3] = {0};
  const bool ok = status || PyArg_Parse(answer, sparse ? "(KKK)" : "K", addresses, addresses + 1,
                                        addresses + 2);
  Py_DECREF(answer);
  memcpy(pointers, addresses, (sparse ? 3 : 1) * sizeof *pointers);
  return ok ? status : MXSHIM_RAISED;
}

static int allocate(MXShimExtras *extras, int service, const int *numbers, void **pointers) {
  Request *request = (Request *)extras;
  PASS_GATE(open);
  if (!open) return MXSHIM_SHUT;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const int status = take_answer(request->ask(request, service, numbers), service, pointers);
  if (!request->type) PyErr_Fetch(&request->type, &request->value, &request->traceback);
  PyErr_Clear();
  PyGILState_Release(gil);
  return status;
}

int plan_serve(Plan *plan, Owner *state, MXShimCall *call, Request *request) {
  request->extras.allocate = allocate;
  call->extras = &request->extras;
  const int status = plan_enter(plan, state, call);
  if (status == MXSHIM_RAISED && request->type) {
    forget_failure();
    PyErr_Restore(request->type, request->value, request->traceback);
  } else { /* the kernel did without */
    Py_XDECREF(request->type);
    Py_XDECREF(request->value);
    Py_XDECREF(request->traceback);
  }
  return status;
}

typedef struct {
  Request request;
  PyObject *services;
} Call;

static PyObject *ask(Request *request, int service, const int *numbers) {
  PyObject *services = ((Call *)request)->services;
  if (service == MXSHIM_ALLOC_GPU) Py_RETURN_NONE;
  if (service == MXSHIM_ALLOC_CPU) return PyObject_CallMethod(services, "alloc_cpu", "i", *numbers);
  return PyObject_CallMethod(services, "alloc_sparse", "iii", numbers[0], numbers[1], numbers[2]);
}

/* invoke(state, words, services): a replay on bare addresses, which zeroes nothing. `words` has
 * each tensor's, and for a sparse call the four rows of MXShimExtras after that. `services` is a
 * mxshim.host.services.Services. */
PyObject *plan_invoke(PyObject *object, PyObject *const *args, Py_ssize_t count) {
  Plan *self = (Plan *)object;
  const Py_ssize_t tensors = self->native->num_inputs + self->native->num_outputs;
  const Py_ssize_t size = count == 3 && PyList_Check(args[1]) ? PyList_GET_SIZE(args[1]) : -1;
  Owner *state;
  if (size != tensors && size != 5 * tensors) return PyErr_BadArgument(), NULL;
  if (!owner_or_none(args[0], &state)) return NULL;
  void *words[size + 1];
  for (Py_ssize_t i = 0; i < size; i++) words[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(args[1], i));
  if (PyErr_Occurred()) return NULL;

  int64_t *sparse = size > tensors ? (int64_t *)(words + tensors) : NULL;
  Call call = {{.extras = {.sparse = sparse}, .ask = ask}, args[2]};
  MXShimCall native = {.data = words};
  const int status = plan_serve(self, state, &native, &call.request);
  if (!status) Py_RETURN_NONE;
  return PyErr_Occurred() ? NULL : raise_status(object, status, native.failed_in);
}
