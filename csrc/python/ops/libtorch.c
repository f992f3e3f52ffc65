/* Asking libtorch directly. A small call has a dozen questions for PyTorch, and through its Python
 * bindings they would take longer than all the rest. */
#include "python/ops/ops.h"

/* An at::Tensor is one pointer, to its TensorImpl, and is the first field of its Python object. */
typedef struct {
  PyObject_HEAD
  void *impl;
} Tensor;

/* These are in the order of `torch_private.libtorch_functions`. Only the first two can throw. */
static struct {
  void (*describe)(void *const *tensor, void *dl_tensor, bool read_only);
  void (*bump_version)(void *const *tensor); /* It refuses an inference tensor. */
  bool (*is_inference)(void *const *tensor), (*is_neg)(void *const *tensor);
  bool (*requires_grad)(const void *impl);
  void *const *(*tracing_state)(void);
  bool (*includes_key)(uint16_t dispatch_key);
} libtorch;
enum { NUM_FUNCTIONS = sizeof libtorch / sizeof(void *) };
static uint16_t transform_key;

int describe_catching(void (*describe)(void *const *, void *, bool), void *const *tensor,
                      void *dl_tensor);

static int describe(PyObject *plain_tensor, DLTensor *result) {
  return describe_catching(libtorch.describe, &((Tensor *)plain_tensor)->impl, result);
}

/* Each hook's `self` is torch.Tensor. */
static void *const *unwrap(PyObject *tensor_type, PyObject *value) {
  if (PyObject_TypeCheck(value, (PyTypeObject *)tensor_type)) return &((Tensor *)value)->impl;
  return PyErr_BadArgument(), NULL;
}

static PyObject *is_neg(PyObject *tensor_type, PyObject *value) {
  void *const *tensor = unwrap(tensor_type, value);
  return tensor ? Py_NewRef(libtorch.is_neg(tensor) ? Py_True : Py_False) : NULL;
}

static PyObject *requires_grad(PyObject *tensor_type, PyObject *value) {
  void *const *tensor = unwrap(tensor_type, value);
  return tensor ? Py_NewRef(libtorch.requires_grad(*tensor) ? Py_True : Py_False) : NULL;
}

static PyObject *bump_version(PyObject *tensor_type, PyObject *value) {
  void *const *tensor = unwrap(tensor_type, value);
  if (tensor && !libtorch.is_inference(tensor)) libtorch.bump_version(tensor);
  return tensor ? Py_NewRef(Py_None) : NULL;
}

static PyObject *in_trace_or_transform(PyObject *Py_UNUSED(tensor_type), PyObject *Py_UNUSED(no)) {
  const bool is_in = *libtorch.tracing_state() || libtorch.includes_key(transform_key);
  return Py_NewRef(is_in ? Py_True : Py_False);
}

/* Gives whether `Tensor` is right for this PyTorch, or else -1. The sample comes through DLPack, as
 * a tracer would record any other way of making one. */
static int has_known_layout(const Adapter *adapter, PyObject *impl_of) {
  void *data;
  PyObject *sample = exchange_new(adapter, (MXShimSpec){0}, sizeof(float), 1, &data);
  PyObject *impl = sample ? PyObject_CallOneArg(impl_of, sample) : NULL;
  const bool is_known = impl && PyLong_AsVoidPtr(impl) == ((Tensor *)sample)->impl;
  Py_XDECREF(impl);
  Py_XDECREF(sample);
  return PyErr_Occurred() ? -1 : is_known;
}

/* use_libtorch(adapter, addresses, impl_of, transform_key) gives the hooks below, or None if this
 * PyTorch is not as expected. */
PyObject *use_libtorch(PyObject *Py_UNUSED(module), PyObject *args) {
  static PyMethodDef methods[] = {
      {"is_neg", is_neg, METH_O, NULL},
      {"requires_grad", requires_grad, METH_O, NULL},
      {"bump_version", bump_version, METH_O, NULL},
      {"in_trace_or_transform", in_trace_or_transform, METH_NOARGS, NULL},
  };
  Adapter *adapter;
  PyObject *addresses, *impl_of;
  if (!PyArg_ParseTuple(args, "O!O!OH", &AdapterType, &adapter, &PyTuple_Type, &addresses, &impl_of,
                        &transform_key)) {
    return NULL;
  }
  if (!adapter->table || PyTuple_GET_SIZE(addresses) != NUM_FUNCTIONS) Py_RETURN_NONE;
  void *found[NUM_FUNCTIONS];
  for (int i = 0; i < NUM_FUNCTIONS; i++) {
    found[i] = PyLong_AsVoidPtr(PyTuple_GET_ITEM(addresses, i));
  }
  const int is_known = PyErr_Occurred() ? -1 : has_known_layout(adapter, impl_of);
  if (is_known <= 0) return is_known ? NULL : Py_NewRef(Py_None);
  memcpy(&libtorch, found, sizeof libtorch);
  adapter->describe = describe;
  PyObject *result = PyTuple_New(Py_ARRAY_LENGTH(methods));
  for (size_t i = 0; result && i < Py_ARRAY_LENGTH(methods); i++) {
    PyObject *hook = PyCFunction_New(methods + i, PyTuple_GET_ITEM(adapter->plain_types, 0));
    if (hook) PyTuple_SET_ITEM(result, i, hook);
    else Py_CLEAR(result);
  }
  return result;
}
