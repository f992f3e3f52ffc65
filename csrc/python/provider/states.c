/* Making and destroying the instance behind a state. No Python of ours runs between its __init__
 * and its owner, or before its destroy(), so a signal cannot make it miss either. */
#include "python/provider/served.h"

void *state_create(const MXShimRequest *request) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  Kernel *kernel = PyMem_Malloc(sizeof *kernel);
  if (!kernel) return finish(PyErr_NoMemory(), gil), NULL;
  PyObject *given = kernel_for(request, kernel) ? keywords_for(kernel) : NULL;
  if (given && kernel->definition->stateful) {
    kernel->instance = PyObject_VectorcallDict(kernel->definition->target, NULL, 0, given);
  }
  /* A class that a host has loaded may since have given its name to a function. */
  const bool ok = given && (kernel->instance || !kernel->definition->stateful);
  if (!ok) exception_record_current();
  Py_XDECREF(given);
  if (!ok) kernel_clear(kernel), PyMem_Free(kernel);
  else if (!kernel->holds_definition) kernel->holds_definition = Py_NewRef(kernel->definition);
  PyGILState_Release(gil);
  return ok ? kernel : NULL;
}

/* An exception from a signal's handler, on its way past a destroy() to the main thread's next
 * instruction. A destructor has no caller of its own to raise it in. This is a slot. */
static PyObject *interruption;

static int raise_interruption(void *Py_UNUSED(nothing)) {
  PyObject *exception = slot_take(&interruption);
  if (!exception) return 0;
  exception_restore(exception);
  return -1;
}

/* Sorts out what destroy() raised, and gives true if that was before its first statement. */
static bool must_repeat(const Kernel *kernel, PyObject **held) {
  PyObject *exception = exception_take();
  PyObject *verdict = PyObject_CallMethod((PyObject *)kernel->definition, "judge", "O", exception);
  int is_interruption = true, repeats = false;
  if (!verdict || !PyArg_ParseTuple(verdict, "pp", &is_interruption, &repeats)) {
    Py_SETREF(exception, exception_take()); /* Another signal came. */
  }
  Py_XDECREF(verdict);
  if (is_interruption) {
    Py_XSETREF(*held, exception);
  } else {
    exception_restore(exception);
    PyErr_WriteUnraisable(kernel->instance);
  }
  return repeats;
}

void state_destroy(void *pointer) {
  static PyObject *destroy;
  Kernel *kernel = pointer;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const MXShimFault earlier = mxshim_fault_take(); /* destroy() may call operators that fail */
  PyObject *held = slot_take(&interruption);
  for (bool calls = kernel->instance; calls;) {
    if (PyErr_CheckSignals()) {
      Py_XSETREF(held, exception_take());
    } else {
      calls = !(intern(&destroy, "destroy") &&
                succeeded(PyObject_CallMethodNoArgs(kernel->instance, destroy))) &&
              must_repeat(kernel, &held);
    }
  }
  kernel_clear(kernel);
  PyMem_Free(kernel);
  if (held) {
    slot_put(&interruption, held);
    Py_AddPendingCall(raise_interruption, NULL);
  }
  mxshim_fault_set(earlier);
  PyGILState_Release(gil);
}

/* instance_at(address), of a state that the provider made and that nobody can be closing. */
PyObject *instance_at(PyObject *Py_UNUSED(module), PyObject *address) {
  const MXShimProvidedState *state = PyLong_AsVoidPtr(address);
  const Kernel *kernel = state ? mxshim_owner_get(state->owner) : NULL;
  return kernel && kernel->instance ? Py_NewRef(kernel->instance) : (PyErr_BadArgument(), NULL);
}
