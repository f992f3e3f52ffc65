/* Serving a running kernel's requests for memory from Python. */
#include "python/ops/ops.h"

/* Gives the address or addresses, or None to leave the request to the host. */
static PyObject *ask(Call *call, int service, const int *numbers) {
  if (service == MXSHIM_ALLOC_GPU && call->gpu >= 0) return launch_workspace(call, numbers[0]);
  if (service == MXSHIM_ALLOC_CPU && call->workspace) {
    return PyObject_CallFunction(call->workspace, "i", numbers[0]);
  }
  if (service != MXSHIM_ALLOC_SPARSE || !call->sparse_outputs) Py_RETURN_NONE;
  return PyObject_CallMethod(call->sparse_outputs, "allocate", "iii", numbers[0], numbers[1],
                             numbers[2]);
}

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

int serve_request(MXShimRun *run, int service, const int *numbers, void **pointers) {
  Call *call = (Call *)run;
  MXSHIM_PASS_GATE(open);
  if (!open) return MXSHIM_PYTHON_GONE;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const int status = take_answer(ask(call, service, numbers), service, pointers);
  if (!call->type) PyErr_Fetch(&call->type, &call->exception, &call->traceback);
  PyErr_Clear();
  PyGILState_Release(gil);
  return status;
}

bool settle_requests(Call *call, int status) {
  const bool stopped_kernel = status == MXSHIM_RAISED;
  if (stopped_kernel) mxshim_fault_clear();
  PyErr_Restore(call->type, call->exception, call->traceback);
  if (!stopped_kernel) PyErr_Clear();
  return !stopped_kernel;
}
