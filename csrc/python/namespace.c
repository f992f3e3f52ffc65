/* A base class that calls `self._missing(name)` for an attribute that is not there. Before Python
 * 3.12, a __getattr__ would slow every lookup that succeeds by a sixth of a small call. */
#include "python/threads.h"

#include <stddef.h>

typedef struct {
  PyObject_HEAD
  PyObject *dict;
} Namespace;

static PyObject *namespace_getattr(PyObject *self, PyObject *name) {
  PyObject *dict = ((Namespace *)self)->dict;
  PyObject *value = dict ? dict_get(dict, name) : NULL;
  if (value || PyErr_Occurred()) return value;
  value = PyObject_GenericGetAttr(self, name);
  if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
  PyErr_Clear();
  return PyObject_CallMethod((PyObject *)Py_TYPE(self), "_missing", "OO", self, name);
}

static int namespace_traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(((Namespace *)self)->dict);
  return 0;
}

static void namespace_dealloc(PyObject *self) {
  PyObject_GC_UnTrack(self);
  Py_CLEAR(((Namespace *)self)->dict);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject NamespaceType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Namespace",
    .tp_basicsize = sizeof(Namespace),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_dictoffset = offsetof(Namespace, dict),
    .tp_getset = (PyGetSetDef[]){{.name = "__dict__", .get = PyObject_GenericGetDict}, {0}},
    .tp_getattro = namespace_getattr,
    .tp_new = PyType_GenericNew,
    .tp_traverse = namespace_traverse,
    .tp_dealloc = namespace_dealloc,
};
