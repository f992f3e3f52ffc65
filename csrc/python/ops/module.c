/* The operators' part of the vectorcall module. */
#include "python/ops/ops.h"

struct Hooks hooks;
PyArray_Descr *dtypes[MXSHIM_NUM_DTYPES];

static PyObject *set_hooks(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
  static char *names[] = {"choose_adapter", "spell", "merge", "refuse_attribute", "explain",
                          "warn_of_leak", "launcher", "row_sparse", "blank_output",
                          "shares_memory", NULL};
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "$OOOOOOOOOO", names, &hooks.choose_adapter,
                                   &hooks.spell, &hooks.merge, &hooks.refuse_attribute,
                                   &hooks.explain, &hooks.warn_of_leak, &hooks.launcher,
                                   &hooks.row_sparse, &hooks.blank_output, &hooks.shares_memory)) {
    return NULL;
  }
  Py_INCREF(keywords); /* The dict is never released, so the hooks in it stay alive. */
  Py_RETURN_NONE;
}

static PyObject *find_adapter(PyObject *Py_UNUSED(module), PyObject *value) {
  return Py_XNewRef(adapter_for(value));
}

bool add_ops(PyObject *module) {
  static PyMethodDef functions[] = {
      {"set_hooks", (PyCFunction)(void (*)(void))set_hooks, METH_VARARGS | METH_KEYWORDS,
       "Take the functions that Python has for C."},
      {"adapter_for", find_adapter, METH_O, "Give the adapter for an object's type."},
      {"use_libtorch", use_libtorch, METH_VARARGS, "Give quicker hooks for PyTorch's adapter."},
      {"pack", FASTCALL(attrs_pack) | METH_KEYWORDS, "Spell keywords as a library's attributes."},
      {"fingerprint", FASTCALL(fingerprint), "Hash the bytes of contiguous arrays."},
      {"check_sparse", sparse_check, METH_VARARGS, "Check and widen a sparse tensor's arrays."},
      {0},
  };
  const int numbers[] = {NPY_FLOAT, NPY_DOUBLE, NPY_HALF, NPY_UBYTE, NPY_INT, NPY_BYTE, NPY_LONG};
  for (int code = 0; code < MXSHIM_NUM_DTYPES; code++) {
    dtypes[code] = PyArray_DescrFromType(numbers[code]);
  }
  PyTypeObject *types[] = {&AdapterType, &BindingType, &LauncherType, &LoadedOpType, &PlanType};
  for (size_t i = 0; i < Py_ARRAY_LENGTH(types); i++) {
    if (PyModule_AddType(module, types[i])) return false;
  }
  return operands_start() && sparse_start() && !PyModule_AddFunctions(module, functions);
}
