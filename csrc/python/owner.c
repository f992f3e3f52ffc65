/* An MXShimOwner held by Python. It is freed in tp_dealloc and no sooner: a finalizer in a cycle
 * may still use it after __del__ or ffi.gc would have run. */
#include "python/fastcall.h"

static int without_gil(int (*action)(MXShimOwner *), MXShimOwner *owner) {
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = action(owner);
  Py_END_ALLOW_THREADS
  return status;
}

PyObject *owner_wrap(MXShimOwner *native, PyObject *maker) {
  Owner *self = PyObject_New(Owner, &OwnerType);
  if (!self) {
    PyErr_Clear(); /* The destructor may run Python code. */
    /* Freeing alone would leave a GPU state undestroyed. */
    if (without_gil(mxshim_owner_close, native)) mxshim_fault_clear();
    without_gil(mxshim_owner_free, native);
    return PyErr_NoMemory();
  }
  self->native = native;
  self->maker = Py_NewRef(maker);
  return (PyObject *)self;
}

PyObject *own(PyObject *Py_UNUSED(module), PyObject *args) {
  unsigned long long pointer, destroy;
  if (!PyArg_ParseTuple(args, "KK", &pointer, &destroy)) return NULL;
  MXShimOwner *native = mxshim_owner_new((void *)pointer, (MXShimDestroy)destroy);
  if (native) return owner_wrap(native, Py_None);
  Py_BEGIN_ALLOW_THREADS
  ((MXShimDestroy)destroy)((void *)pointer); /* The caller has given the pointer up. */
  Py_END_ALLOW_THREADS
  return PyErr_NoMemory();
}

static PyObject *owner_close(PyObject *object, PyObject *Py_UNUSED(arguments)) {
  Owner *self = (Owner *)object;
  const int status = without_gil(mxshim_owner_close, self->native);
  return status ? raise_fault(self->maker) : Py_NewRef(Py_None);
}

static PyObject *owner_closed(PyObject *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(!mxshim_owner_get(((Owner *)self)->native));
}

static void owner_dealloc(PyObject *object) {
  Owner *self = (Owner *)object;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const int status = without_gil(mxshim_owner_free, self->native);
  if (status && self->maker == Py_None) {
    mxshim_fault_clear(); /* It was left by a call that the destructor recovered from. */
  } else if (status) {
    raise_fault(self->maker);
    PyErr_WriteUnraisable(NULL);
  }
  PyErr_Restore(type, value, traceback);
  Py_DECREF(self->maker);
  PyObject_Free(self);
}

PyTypeObject OwnerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Owner",
    .tp_basicsize = sizeof(Owner),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = owner_dealloc,
    .tp_methods = (PyMethodDef[]){{"close", owner_close, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "closed", .get = owner_closed}, {0}},
};
