/* Small pieces for calling Python, and for being called by it. */
#include "python/fastcall.h"

PyObject *raise_fault(PyObject *subject) {
  succeeded(PyObject_CallMethod(subject, "_fail", NULL));
  mxshim_fault_clear(); /* `_fail` takes the fault, unless memory runs out first. */
  return NULL;
}

PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

PyObject *dict_of(PyObject *keywords, PyObject *const *values) {
  PyObject *dict = PyDict_New();
  for (Py_ssize_t i = 0; dict && keywords && i < PyTuple_GET_SIZE(keywords); i++) {
    if (PyDict_SetItem(dict, PyTuple_GET_ITEM(keywords, i), values[i])) Py_CLEAR(dict);
  }
  return dict;
}

bool call_finally(PyObject *function, PyObject *const *args, size_t count) {
  if (!PyErr_Occurred()) return succeeded(PyObject_Vectorcall(function, args, count, NULL));
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  succeeded(PyObject_Vectorcall(function, args, count, NULL));
  PyErr_Restore(type, value, traceback);
  return false;
}

PyObject *call_with_arguments(PyObject *self, const char *method, PyObject *last,
                              PyObject *const *args, Py_ssize_t num_positional,
                              PyObject *keywords) {
  PyObject *positional = tuple_of(args, num_positional);
  PyObject *named = positional ? dict_of(keywords, args + num_positional) : NULL;
  PyObject *name = named ? PyUnicode_InternFromString(method) : NULL;
  PyObject *result =
      name ? PyObject_CallMethodObjArgs(self, name, positional, named, last, NULL) : NULL;
  Py_XDECREF(positional);
  Py_XDECREF(named);
  Py_XDECREF(name);
  return result;
}

PyObject *alloc_vectorcallable(PyTypeObject *type) {
#if PY_VERSION_HEX < 0x030c0000 /* A class statement does not inherit this flag. */
  if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
#endif
  return type->tp_alloc(type, 0);
}

/* Lets the interpreter go past a class's own `__call__`, which must mean the same as its base's. */
PyObject *use_vectorcall(PyObject *Py_UNUSED(module), PyObject *type) {
  if (!PyType_Check(type) || !((PyTypeObject *)type)->tp_vectorcall_offset) {
    return PyErr_BadArgument(), NULL;
  }
  ((PyTypeObject *)type)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  Py_RETURN_NONE;
}

/* Without a GIL, threads that call one object would queue to write its reference count. The
 * interpreter stops counting its own references to this one, as it does for functions, and only the
 * collector frees it. */
PyObject *defer_reference_count(PyObject *Py_UNUSED(module), PyObject *object) {
#ifdef Py_GIL_DISABLED
  PyUnstable_Object_EnableDeferredRefcount(object);
#else
  (void)object;
#endif
  Py_RETURN_NONE;
}
