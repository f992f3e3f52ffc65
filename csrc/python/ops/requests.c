/* Serving a running kernel's requests for memory from Python. */
#include "python/ops/ops.h"

/* Gives the address, or None to leave the request to the host. */
static PyObject *ask_for_workspace(Call *call, int service, int size) {
  if (service == MXSHIM_ALLOC_GPU && call->gpu >= 0) return launch_workspace(call, size);
  if (service == MXSHIM_ALLOC_CPU && call->workspace) {
    return PyObject_CallFunction(call->workspace, "i", size);
  }
  Py_RETURN_NONE;
}

static int serve(Call *call, int service, const int *numbers, void **pointers) {
  if (service == MXSHIM_ALLOC_SPARSE && call->sparse_outputs) {
    const bool ok = sparse_output_allocate(call, numbers[0], numbers[1], numbers[2], pointers);
    return ok ? MXSHIM_OK : MXSHIM_RAISED;
  }
  PyObject *answer = ask_for_workspace(call, service, numbers[0]);
  if (!answer) return MXSHIM_RAISED;
  const int status = answer == Py_None ? MXSHIM_NOT_OFFERED : MXSHIM_OK;
  unsigned long long address = 0;
  const bool ok = status || PyArg_Parse(answer, "K", &address);
  Py_DECREF(answer);
  *pointers = (void *)address;
  return ok ? status : MXSHIM_RAISED;
}

/* A kernel's own threads may fail at once, and the first exception stands. */
static void keep_exception(Call *call) {
  PyObject *type, *exception, *traceback, *none = NULL;
  PyErr_Fetch(&type, &exception, &traceback);
  if (__atomic_compare_exchange_n(&call->type, &none, type, false, __ATOMIC_RELAXED,
                                  __ATOMIC_RELAXED)) {
    call->exception = exception, call->traceback = traceback;
  } else {
    PyErr_Restore(type, exception, traceback);
    PyErr_Clear();
  }
}

int serve_request(MXShimRun *run, int service, const int *numbers, void **pointers) {
  Call *call = (Call *)run;
  MXSHIM_PASS_GATE(open);
  if (!open) return MXSHIM_PYTHON_GONE;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const int status = serve(call, service, numbers, pointers);
  if (status == MXSHIM_RAISED) keep_exception(call);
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
