/* Checking that what a kernel's function reads is still what it was traced with. */
#include "python/packet/program.h"
#include "python/threads.h"

/* A watch is (source, key, object). The source is a dict, a cell, or a function to give the key to.
 * Ellipsis stands for a missing key and for an empty cell. */
static int watch_holds(PyObject *watch) {
  PyObject *source = PyTuple_GET_ITEM(watch, 0), *key = PyTuple_GET_ITEM(watch, 1), *found;
  PyObject *expected = PyTuple_GET_ITEM(watch, 2);
  if (PyDict_CheckExact(source)) {
    found = dict_get(source, key);
  } else if (PyCell_Check(source)) {
    found = PyCell_Get(source);
  } else {
    found = PyObject_CallOneArg(source, key);
  }
  if (!found) return PyErr_Occurred() ? -1 : expected == Py_Ellipsis;
  const bool same = found == expected;
  Py_DECREF(found);
  return same;
}

int watches_hold(PyObject *watches) {
  int hold = 1;
  for (Py_ssize_t i = 0; hold > 0 && i < PyTuple_GET_SIZE(watches); i++) {
    hold = watch_holds(PyTuple_GET_ITEM(watches, i));
  }
  return hold;
}
