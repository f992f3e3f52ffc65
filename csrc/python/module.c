/* The vectorcall module, mxshim._fastcall. */
#define MXSHIM_IMPORTS_NUMPY
#include "python/fastcall.h"

const MXShimApi *api;

PyObject *raise_status(PyObject *subject, int status, int failed_in) {
  Py_XDECREF(PyObject_CallMethod(subject, "_fail", "ii", status, failed_in));
  return NULL;
}

PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *address) {
  if (api) Py_RETURN_NONE;
  if (!(api = PyLong_AsVoidPtr(address))) return NULL;
  /* Daemon threads should be out of their kernels before the libraries' statics are destroyed. */
  Py_AtExit(api->settle);
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"bind", bind, METH_O, "Take the address of the C shim's table of functions."},
    {"fingerprint", FASTCALL(fingerprint), "Hash the bytes of contiguous arrays."},
    {"record_exception", exception_record, METH_O, "Make it this thread's failure."},
    {"take_exception", exception_take, METH_NOARGS, "Take this thread's exception, or None."},
    {"serve", serve, METH_VARARGS, "Take the makers of kernels, and give the runner's address."},
    {0},
};

PyMODINIT_FUNC PyInit__fastcall(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mxshim._fastcall",
                                   .m_size = -1, .m_methods = functions};
  import_array();
  PyObject *module = PyModule_Create(&definition);
  PyTypeObject *types[] = {&OwnerType, &PlanType, &DispatcherType, &NamespaceType};
  for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++) {
    if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
  }
  return module;
}
