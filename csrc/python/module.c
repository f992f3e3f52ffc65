/* The vectorcall module, mxshim._fastcall. */
#define MXSHIM_IMPORTS_NUMPY
#include "python/fastcall.h"

static PyMethodDef functions[] = {
    {"new_array", array_for_python, METH_VARARGS, "Make an aligned array for a result."},
    {"data_address", data_address, METH_O, "Give the address of an array's first element."},
    {"record_exception", exception_record, METH_O, "Make it this thread's fault."},
    {"fault_exception", exception_of_fault, METH_NOARGS,
     "Give the exception in its fault, or None."},
    {"inner_loop", inner_loop, METH_VARARGS, "Give the addresses of a ufunc's loop and data."},
    {"packet_archs", packet_archs, METH_NOARGS, "Map each arch to whether this CPU has it."},
    {"own", own, METH_VARARGS, "Make an Owner of a pointer and a destroy callback."},
    {"bind_packed", packed_bind, METH_VARARGS, "Take the packed runtime and Python's conversions."},
    {"share", packed_share, METH_VARARGS, "Give C a reference to an extension object."},
    {"object_at", object_at, METH_O, "Give the object that C has a reference to."},
    {"use_vectorcall", use_vectorcall, METH_O, "Call a class's instances as its base does."},
    {"defer_reference_count", defer_reference_count, METH_O, "Let threads call it unhindered."},
    {0},
};

PyMODINIT_FUNC PyInit__fastcall(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mxshim._fastcall",
                                   .m_size = -1, .m_methods = functions};
  import_array();
  PyObject *module = make_recycler() ? PyModule_Create(&definition) : NULL;
#ifdef Py_GIL_DISABLED
  if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED)) Py_CLEAR(module);
#endif
  PyTypeObject *types[] = {&OwnerType, &NamespaceType, &ProgramType, &KernelType, &FunctionType};
  for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++) {
    if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
  }
  if (module && !(add_ops(module) && add_provider(module) && add_xla(module))) Py_CLEAR(module);
  /* Daemon threads should be out of their kernels before the libraries' statics are destroyed. */
  if (module) Py_AtExit(mxshim_settle);
  return module;
}
