/* Two calls with equal signatures mean the same to Python, whatever that meaning is: this file
 * knows no keyword and no rule. It runs no Python code, so nothing changes while it reads. */
#include "python/fastcall.h"

#include <numpy/arrayscalars.h>

enum { ARRAY, TENSOR, CONSTANT, INT, FLOAT, STR, TUPLE, LIST, DICT, NUMPY_SCALAR, DTYPE };

static inline bool put(Signature *signature, uint64_t word) {
  if (signature->length == SIGNATURE_WORDS) return false;
  signature->words[signature->length++] = word;
  return true;
}

static inline bool put_tag(Signature *signature, int tag, uint64_t payload) {
  return put(signature, payload << 8 | tag);
}

static inline bool put_bytes(Signature *signature, const void *bytes, size_t size) {
  const size_t words = (size + 7) / 8;
  if (words > SIGNATURE_WORDS - signature->length) return false;
  if (words) signature->words[signature->length + words - 1] = 0;
  memcpy(signature->words + signature->length, bytes, size);
  signature->length += words;
  return true;
}

static inline bool put_array(Signature *signature, PyObject *object) {
  PyArrayObject *array = (PyArrayObject *)object;
  const int ndim = PyArray_NDIM(array);
  uint64_t *words = signature->words + signature->length;
  if (signature->length + 1 + ndim > SIGNATURE_WORDS) return false;
  signature->length += 1 + ndim;
  words[0] = ((uint64_t)PyArray_TYPE(array) << 8 | ndim) << 8 | ARRAY;
  for (int i = 0; i < ndim; i++) words[1 + i] = PyArray_DIM(array, i);
  signature->arrays[++signature->num_arrays] = object;
  return true;
}

static bool put_tensor(Signature *signature, PyObject *object) {
  DLTensor tensor;
  const uint64_t type = exchange_read(object, &tensor);
  if (!type || !put_tag(signature, TENSOR, type << 32 | tensor.ndim) ||
      !put_bytes(signature, &tensor.dtype, sizeof tensor.dtype) ||
      !put_bytes(signature, &tensor.device, sizeof tensor.device) ||
      (tensor.ndim && !put_bytes(signature, tensor.shape, tensor.ndim * sizeof *tensor.shape))) {
    return false;
  }
  signature->arrays[++signature->num_arrays] = object;
  return true;
}

static bool is_static_type(PyObject *object) {
  return PyType_Check(object) && !PyType_HasFeature((PyTypeObject *)object, Py_TPFLAGS_HEAPTYPE);
}

static bool put_value(Signature *signature, PyObject *value) {
  PyTypeObject *type = Py_TYPE(value);
  if (type == &PyUnicode_Type) {
    if (!PyUnicode_IS_COMPACT(value)) return false;
    const size_t kind = PyUnicode_KIND(value), size = kind * PyUnicode_GET_LENGTH(value);
    return put_tag(signature, STR, size << 3 | kind) &&
           put_bytes(signature, PyUnicode_DATA(value), size);
  }
  if (type == &PyFloat_Type) {
    const double number = PyFloat_AS_DOUBLE(value);
    return put_tag(signature, FLOAT, 0) && put_bytes(signature, &number, sizeof number);
  }
  if (type == &PyLong_Type) {
    int overflow;
    const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && put_tag(signature, INT, 0) && put(signature, number);
  }
  if (type == &PyArray_Type) return put_array(signature, value);
  if (value == Py_None || type == &PyBool_Type || is_static_type(value)) {
    return put_tag(signature, CONSTANT, 0) && put(signature, (uintptr_t)value);
  }
  if (type == &PyTuple_Type || type == &PyList_Type) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(value);
    bool ok = put_tag(signature, type == &PyList_Type ? LIST : TUPLE, size);
    for (Py_ssize_t i = 0; ok && i < size; i++) {
      ok = put_value(signature, PySequence_Fast_GET_ITEM(value, i));
    }
    return ok;
  }
  if (type == &PyDict_Type) {
    bool ok = put_tag(signature, DICT, PyDict_GET_SIZE(value));
    PyObject *name, *item;
    for (Py_ssize_t position = 0; ok && PyDict_Next(value, &position, &name, &item);) {
      ok = put_value(signature, name) && put_value(signature, item);
    }
    return ok;
  }
#define PUT_IF_SCALAR(Name, number)                                        \
  if (type == &Py##Name##ArrType_Type) {                                   \
    const Py##Name##ScalarObject *scalar = (Py##Name##ScalarObject *)value; \
    return put_tag(signature, NUMPY_SCALAR, number) &&                     \
           put_bytes(signature, &scalar->obval, sizeof scalar->obval);     \
  }
  PUT_IF_SCALAR(Float, NPY_FLOAT)
  PUT_IF_SCALAR(Double, NPY_DOUBLE)
  PUT_IF_SCALAR(Int, NPY_INT)
  PUT_IF_SCALAR(Long, NPY_LONG)
  if (!PyArray_DescrCheck(value)) return put_tensor(signature, value);
  const int number = ((PyArray_Descr *)value)->type_num;
  return PyTypeNum_ISNUMBER(number) && put_tag(signature, DTYPE, number);
}

bool signature_read(Signature *signature, uint64_t scope, PyObject *const *args,
                    Py_ssize_t num_positional, PyObject *keywords) {
  signature->length = signature->num_arrays = 0;
  put(signature, scope);
  for (Py_ssize_t i = 0; i < num_positional; i++) {
    if (!(PyArray_CheckExact(args[i]) ? put_array(signature, args[i])
                                      : put_tensor(signature, args[i]))) {
      return false;
    }
  }
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
    if (!put_value(signature, PyTuple_GET_ITEM(keywords, i)) ||
        !put_value(signature, args[num_positional + i])) {
      return false;
    }
  }
  return true;
}

/* signature(scope, *args, **kwargs): the same as bytes, or None. */
PyObject *signature_of(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                       PyObject *keywords) {
  if (count < 1) return PyErr_BadArgument(), NULL;
  const uint64_t scope = PyLong_AsUnsignedLongLong(args[0]);
  if (PyErr_Occurred()) return NULL;
  Signature signature;
  if (!signature_read(&signature, scope, args + 1, count - 1, keywords)) Py_RETURN_NONE;
  return PyBytes_FromStringAndSize((const char *)signature.words,
                                   signature.length * sizeof *signature.words);
}
