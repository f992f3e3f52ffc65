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
    PyErr_Clear(); /* the destructor may run Python */
    if (without_gil(api->owner_close, native)) forget_failure(); /* freeing spares a GPU state */
    without_gil(api->owner_free, native);
    return PyErr_NoMemory();
  }
  self->native = native;
  self->maker = Py_NewRef(maker);
  return (PyObject *)self;
}

PyObject *own(PyObject *Py_UNUSED(module), PyObject *args) {
  unsigned long long pointer, destroy;
  if (!PyArg_ParseTuple(args, "KK", &pointer, &destroy)) return NULL;
  MXShimOwner *native = api->owner_new(MXSHIM_KIND_HANDLE, (void *)pointer, (MXShimDestroy)destroy);
  if (native) return owner_wrap(native, Py_None);
  Py_BEGIN_ALLOW_THREADS
  ((MXShimDestroy)destroy)((void *)pointer); /* the caller has given it up */
  Py_END_ALLOW_THREADS
  return PyErr_NoMemory();
}

int owner_or_none(PyObject *object, void *owner) {
  if (object != Py_None && !Py_IS_TYPE(object, &OwnerType)) {
    PyErr_BadArgument();
    return 0;
  }
  *(Owner **)owner = object == Py_None ? NULL : (Owner *)object;
  return 1;
}

static PyObject *owner_close(PyObject *object, PyObject *Py_UNUSED(arguments)) {
  Owner *self = (Owner *)object;
  const int status = without_gil(api->owner_close, self->native);
  return status ? raise_status(self->maker, status, MXSHIM_IN_DESTRUCTOR) : Py_NewRef(Py_None);
}

static PyObject *owner_closed(PyObject *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(api->owner_is_closed(((Owner *)self)->native));
}

static void owner_dealloc(PyObject *object) {
  Owner *self = (Owner *)object;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const int status = without_gil(api->owner_free, self->native);
  if (status && self->maker == Py_None) {
    forget_failure(); /* left by a call that the destructor recovered from */
  } else if (status) {
    raise_status(self->maker, status, MXSHIM_IN_DESTRUCTOR);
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
