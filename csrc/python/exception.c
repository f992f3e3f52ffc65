/* Carrying a Python exception through C frames, inside this thread's failure. */
#include "python/fastcall.h"

void release_object(void *object) {
  PASS_GATE(open);
  if (!open) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  Py_DECREF((PyObject *)object);
  PyGILState_Release(gil);
}

PyObject *exception_record(PyObject *Py_UNUSED(module), PyObject *exception) {
  api->failure_set((MXShimFailure){MXSHIM_RAISED, NULL, Py_NewRef(exception), release_object});
  Py_RETURN_NONE;
}

void exception_record_current(void) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback) PyException_SetTraceback(exception, traceback);
  Py_DECREF(type);
  Py_XDECREF(traceback);
  api->failure_set((MXShimFailure){MXSHIM_RAISED, NULL, exception, release_object});
}

PyObject *exception_take(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  const MXShimFailure failure = api->failure_take();
  if (failure.exception) return failure.exception;
  api->failure_set(failure);
  Py_RETURN_NONE;
}
