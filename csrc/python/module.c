/* The vectorcall module, mxshim._fastcall. */
#define MXSHIM_IMPORTS_NUMPY
#include "python/fastcall.h"

const MXShimApi *api;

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
    {"signature", FASTCALL(signature_of) | METH_KEYWORDS, "Give a call's key, or None."},
    {"new_array", array_for_python, METH_VARARGS, "Make an aligned array for a result."},
    {"data_address", data_address, METH_O, "Give the address of an array's first element."},
    {"exchange", exchange_register, METH_VARARGS, "Read this type's objects as tensors."},
    {"window", FASTCALL(exchange_window), "Give an array on the memory of such an object."},
    {"index_faults", index_faults, METH_VARARGS, "Give flags for what is amiss in sparse indices."},
    {"record_exception", exception_record, METH_O, "Make it this thread's failure."},
    {"take_exception", exception_take, METH_NOARGS, "Take this thread's exception, or None."},
    {"serve", serve, METH_VARARGS, "Take the makers of kernels, and give the runner's address."},
    {"inner_loop", inner_loop, METH_VARARGS, "Give the addresses of a ufunc's loop and data."},
    {"packet_archs", packet_archs, METH_NOARGS, "Map each arch to whether this CPU has it."},
    {"own", own, METH_VARARGS, "Make an Owner of a pointer and a destroy callback."},
    {"bind_packed", packed_bind, METH_VARARGS, "Take the packed runtime and Python's conversions."},
    {"share", packed_share, METH_VARARGS, "Give C a reference to an extension object."},
    {"object_at", object_at, METH_O, "Give the object that C has a reference to."},
    {0},
};

PyMODINIT_FUNC PyInit__fastcall(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mxshim._fastcall",
                                   .m_size = -1, .m_methods = functions};
  import_array();
  PyObject *module = PyModule_Create(&definition);
  PyTypeObject *types[] = {&OwnerType, &PlanType, &DispatcherType, &NamespaceType,
                           &ProgramType, &KernelType, &FunctionType, &ShortcutType, &LaunchType};
  for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++) {
    if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
  }
  return module;
}
