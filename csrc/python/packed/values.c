/* Converting the common values between Python and MXNetValue. Every other value, and every one that
 * is wrong, goes to mxshim.packed.values. */
#include "python/packed/packed.h"

const MXShimRuntime *runtime;
PyObject *end_loan_in_python;
static PyObject *encode_in_python, *decode_in_python, *dl_types;
PyTypeObject *function_class;

PyObject *packed_bind(PyObject *Py_UNUSED(module), PyObject *args) {
  if (!PyArg_ParseTuple(args, "OOOOS", &function_class, &encode_in_python, &decode_in_python,
                        &end_loan_in_python, &dl_types)) {
    return NULL;
  }
  runtime = mxshim_packed_runtime();
  Py_INCREF(args); /* The tuple is never released, which keeps the globals above alive. */
  Py_RETURN_NONE;
}

PyObject *packed_share(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *object;
  int code;
  if (!PyArg_ParseTuple(args, "Oi", &object, &code)) return NULL;
  const int made = mxshim_extension_share(object, code, release_object);
  if (made > 0) Py_INCREF(object);
  return made < 0 ? PyErr_NoMemory() : PyLong_FromVoidPtr(object);
}

PyObject *object_at(PyObject *Py_UNUSED(module), PyObject *address) {
  return Py_XNewRef((PyObject *)PyLong_AsVoidPtr(address));
}

/* Returns NULL, with no exception set, for an array that no DLTensor can describe. */
static MXShimArray *lend_array(PyArrayObject *array) {
  const size_t type = PyArray_TYPE(array), ndim = PyArray_NDIM(array);
  if (type >= PyBytes_GET_SIZE(dl_types) / sizeof(DLDataType)) return NULL;
  const DLDataType dtype = ((const DLDataType *)PyBytes_AS_STRING(dl_types))[type];
  if (!dtype.lanes || !PyArray_ISBEHAVED_RO(array)) return NULL;
  MXShimShared *shared = malloc(sizeof *shared + sizeof(MXShimArray) + 2 * ndim * sizeof(int64_t));
  if (!shared) return PyErr_NoMemory(), NULL;
  MXShimArray *lent = (MXShimArray *)(shared + 1);
  int64_t *shape = (int64_t *)(lent + 1);
  int64_t *strides = PyArray_IS_C_CONTIGUOUS(array) ? NULL : shape + ndim;
  for (size_t i = 0; i < ndim; i++) {
    shape[i] = PyArray_DIM(array, i);
    if (!strides) continue;
    strides[i] = PyArray_STRIDE(array, i) / PyArray_ITEMSIZE(array);
    if (PyArray_STRIDE(array, i) % PyArray_ITEMSIZE(array)) return free(shared), NULL;
  }
  *shared = (MXShimShared){1, Py_NewRef((PyObject *)array), release_object, NULL};
  *lent = (MXShimArray){{PyArray_DATA(array), {1, 0}, ndim, dtype, shape, strides, 0},
                        !PyArray_ISWRITEABLE(array)};
  return lent;
}

bool value_encode(PyObject *object, int position, MXNetValue *value, int *code,
                  MXNetByteArray *bytes) {
#define GIVE(CODE, member, expression) return value->member = (expression), *code = CODE, true
  if (PyLong_Check(object)) {
    int overflow;
    const long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (!overflow) GIVE(MXSHIM_INT, v_int64, number);
  } else if (PyArray_CheckExact(object)) {
    MXShimArray *array = lend_array((PyArrayObject *)object);
    if (array) GIVE(MXSHIM_ARRAY, v_handle, array);
  } else if (PyFloat_CheckExact(object)) {
    GIVE(MXSHIM_FLOAT, v_float64, PyFloat_AS_DOUBLE(object));
  } else if (object == Py_None) {
    GIVE(MXSHIM_NULL, v_handle, NULL);
  } else if (PyUnicode_Check(object)) {
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text && !memchr(text, 0, size)) GIVE(MXSHIM_STR, v_str, text);
    if (PyErr_ExceptionMatches(PyExc_UnicodeError)) PyErr_Clear();
  } else if (PyBytes_Check(object)) {
    *bytes = (MXNetByteArray){PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object)};
    GIVE(MXSHIM_BYTES, v_handle, bytes);
  } else if (PyObject_TypeCheck(object, function_class)) {
    runtime->retain(((Function *)object)->native, MXSHIM_FUNCTION);
    GIVE(MXSHIM_FUNCTION, v_handle, ((Function *)object)->native);
  } else if (PyFunction_Check(object) || PyMethod_Check(object)) {
    MXShimFunction *closure = closure_new(object);
    if (closure) GIVE(MXSHIM_FUNCTION, v_handle, closure);
  }
  if (PyErr_Occurred()) return false;
  /* The answer is a code and bits, or else an array or a Function to encode in its place. */
  PyObject *answer = PyObject_CallFunction(encode_in_python, "Oi", object, position);
  if (!answer) return false;
  const bool ok = PyTuple_Check(answer) ? PyArg_ParseTuple(answer, "iK", code, &value->v_uint64)
                                        : value_encode(answer, position, value, code, bytes);
  Py_DECREF(answer);
  return ok;
}

PyObject *value_decode(MXNetValue value, int code, int position, PyObject *source) {
  switch (code) {
    case MXSHIM_UINT: return PyLong_FromUnsignedLongLong(value.v_uint64);
    case MXSHIM_FLOAT: return PyFloat_FromDouble(value.v_float64);
    case MXSHIM_NULL: Py_RETURN_NONE;
  }
  if (value.v_handle && code == MXSHIM_STR) {
    PyObject *text = PyUnicode_FromString(value.v_str);
    if (text || !PyErr_ExceptionMatches(PyExc_UnicodeError)) return text;
    PyErr_Clear();
  } else if (value.v_handle && code == MXSHIM_BYTES) {
    const MXNetByteArray *bytes = value.v_handle;
    return PyBytes_FromStringAndSize(bytes->data, bytes->size);
  } else if (value.v_handle && code == MXSHIM_FUNCTION &&
             ((MXShimFunction *)value.v_handle)->call != libmxnet_call) {
    runtime->retain(value.v_handle, code);
    return function_wrap(function_class, value.v_handle);
  } else if (value.v_handle && code == MXSHIM_ARRAY) {
    const MXShimShared *shared = MXSHIM_SHARED(value.v_handle);
    if (shared->destroy == release_object) return Py_NewRef((PyObject *)shared->self);
  }
  return PyObject_CallFunction(decode_in_python, "iKiO", code, value.v_uint64, position,
                               source ? source : Py_None);
}

void value_release(MXNetValue value, int code) {
  if (code < MXSHIM_ARRAY || !value.v_handle) return;
  if (code <= MXSHIM_FUNCTION) {
    MXShimShared *shared = MXSHIM_SHARED(value.v_handle);
    long references = __atomic_load_n(&shared->references, __ATOMIC_ACQUIRE);
    while (references > 1) {
      if (__atomic_compare_exchange_n(&shared->references, &references, references - 1, true,
                                      __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
        return;
      }
    }
    if (shared->destroy == release_object) { /* a Python object is freed with the GIL held */
      if (shared->owner) mxshim_owner_free(shared->owner);
      else Py_DECREF((PyObject *)shared->self);
      free(shared);
      return;
    }
  }
  /* A destructor may run, and may wait for a thread that needs the GIL. */
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  Py_BEGIN_ALLOW_THREADS
  runtime->release(value.v_handle, code);
  Py_END_ALLOW_THREADS
  PyErr_Restore(type, exception, traceback);
}
