/* From a call's keywords to its attributes: each name and each value in UTF-8, ending in a NUL.
 * Plain values are spelt here, and any other by Python. */
#include "python/ops/ops.h"

#include <numpy/arrayscalars.h>

typedef struct {
  PyObject *op_name, *bytes;
  Py_ssize_t size;
} Text;

/* Gives false with no exception if the text has a NUL or is too long. */
static bool append(Text *text, PyObject *string) {
  const bool ascii = PyUnicode_IS_COMPACT_ASCII(string);
  PyObject *encoded = ascii ? NULL : PyUnicode_AsEncodedString(string, "utf-8", "surrogateescape");
  if (!ascii && !encoded) return false;
  const char *bytes = ascii ? PyUnicode_DATA(string) : PyBytes_AS_STRING(encoded);
  const Py_ssize_t size = 1 + (ascii ? PyUnicode_GET_LENGTH(string) : PyBytes_GET_SIZE(encoded));
  const Py_ssize_t end = text->size + size;
  const bool ok = end <= MXSHIM_MAX_ATTRS_SIZE && !memchr(bytes, 0, size - 1) &&
                  (end <= PyBytes_GET_SIZE(text->bytes) || !_PyBytes_Resize(&text->bytes, 2 * end));
  if (ok) memcpy(PyBytes_AS_STRING(text->bytes) + text->size, bytes, size), text->size = end;
  Py_XDECREF(encoded);
  return ok;
}

static bool is_plain(PyObject *value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value) ||
         PyBool_Check(value) || value == Py_None;
}

static bool append_attribute(Text *text, PyObject *name, PyObject *value) {
  PyObject *spelt = is_plain(value) ? PyObject_Str(value)
                                    : PyObject_CallFunction(hooks.spell, "On", value,
                                                            MXSHIM_MAX_ATTRS_SIZE - text->size);
  const bool ok = spelt && append(text, name) && append(text, spelt);
  if (!ok) {
    if (PyErr_Occurred()) exception_record_current();
    else mxshim_fault_clear();
    succeeded(PyObject_CallFunctionObjArgs(hooks.refuse_attribute, text->op_name, name, spelt, NULL));
    mxshim_fault_clear();
  }
  Py_XDECREF(spelt);
  return ok;
}

/* The keywords add to the attributes in `base`, or replace them. */
static PyObject *pack(PyObject *op_name, PyObject *base, PyObject *keywords) {
  static PyObject *attrs_keyword;
  const int nested = intern(&attrs_keyword, "attrs") ? PyDict_Contains(keywords, attrs_keyword) : -1;
  if (nested < 0) return NULL;
  PyObject *merged = nested || PyBytes_GET_SIZE(base)
                         ? PyObject_CallFunctionObjArgs(hooks.merge, op_name, base, keywords, NULL)
                         : Py_NewRef(keywords);
  if (!merged) return NULL;
  Text text = {op_name, PyBytes_FromStringAndSize(NULL, 64), 0};
  bool ok = text.bytes;
  PyObject *name, *value;
  for (Py_ssize_t position = 0; ok && PyDict_Next(merged, &position, &name, &value);) {
    ok = (PyUnicode_Check(name) || PyErr_BadArgument()) && append_attribute(&text, name, value);
  }
  Py_DECREF(merged);
  if (!ok || _PyBytes_Resize(&text.bytes, text.size)) Py_CLEAR(text.bytes);
  return text.bytes;
}

/* pack(op_name, keywords, base=b"") */
PyObject *attrs_pack(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *op_name, *keywords, *base = NULL, *none = PyBytes_FromString("");
  const bool ok = none && PyArg_ParseTuple(args, "UO!|S", &op_name, &PyDict_Type, &keywords, &base);
  PyObject *attrs = ok ? pack(op_name, base ?: none, keywords) : NULL;
  Py_XDECREF(none);
  return attrs;
}

/* Keywords with equal words are spelt alike. Writing the words runs no Python code, and gives NULL
 * if there is no room, or for a value whose spelling its bits do not settle. */
enum { MOST_WORDS = 256 };
enum { BASE, CONSTANT, INT, FLOAT, TUPLE, LIST, DICT, DTYPE, STR, NUMPY_SCALAR = 32 };

static inline uint64_t *put_pair(uint64_t *words, const uint64_t *end, int tag, uint64_t payload) {
  if (end - words < 2) return NULL;
  words[0] = tag, words[1] = payload;
  return words + 2;
}

static inline uint64_t *put_sized(uint64_t *words, const uint64_t *end, int tag, const void *bytes,
                                  size_t size) {
  return words_for(size) > (size_t)(end - words) ? NULL : put_bytes(words, tag, bytes, size);
}

static uint64_t *put_other(uint64_t *words, const uint64_t *end, PyObject *value);

static inline uint64_t *put_value(uint64_t *words, const uint64_t *end, PyObject *value) {
  if (PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT(value)) {
    const size_t kind = PyUnicode_KIND(value), size = kind * PyUnicode_GET_LENGTH(value);
    return put_sized(words, end, STR + kind, PyUnicode_DATA(value), size);
  }
  if (!PyFloat_CheckExact(value)) return put_other(words, end, value);
  return put_sized(words, end, FLOAT, &((PyFloatObject *)value)->ob_fval, sizeof(double));
}

static uint64_t *put_other(uint64_t *words, const uint64_t *end, PyObject *value) {
  PyTypeObject *type = Py_TYPE(value);
  if (type == &PyLong_Type) {
    int overflow;
    const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? NULL : put_pair(words, end, INT, number);
  }
  if (value == Py_None || type == &PyBool_Type ||
      (PyType_Check(value) && !PyType_HasFeature((PyTypeObject *)value, Py_TPFLAGS_HEAPTYPE))) {
    return put_pair(words, end, CONSTANT, (uintptr_t)value);
  }
  if (type == &PyTuple_Type || type == &PyList_Type) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(value);
    words = put_pair(words, end, type == &PyList_Type ? LIST : TUPLE, size);
    for (Py_ssize_t i = 0; words && i < size; i++) {
      words = put_value(words, end, PySequence_Fast_GET_ITEM(value, i));
    }
    return words;
  }
  if (type == &PyDict_Type) {
    words = put_pair(words, end, DICT, PyDict_GET_SIZE(value));
    PyObject *name, *item;
    for (Py_ssize_t position = 0; words && PyDict_Next(value, &position, &name, &item);) {
      if ((words = put_value(words, end, name))) words = put_value(words, end, item);
    }
    return words;
  }
#define PUT_IF_SCALAR(Name, number)                                                         \
  if (type == &Py##Name##ArrType_Type) {                                                    \
    const Py##Name##ScalarObject *scalar = (Py##Name##ScalarObject *)value;                 \
    return put_sized(words, end, NUMPY_SCALAR + number, &scalar->obval, sizeof scalar->obval); \
  }
  PUT_IF_SCALAR(Float, NPY_FLOAT)
  PUT_IF_SCALAR(Double, NPY_DOUBLE)
  PUT_IF_SCALAR(Int, NPY_INT)
  PUT_IF_SCALAR(Long, NPY_LONG)
  if (!PyArray_DescrCheck(value)) return NULL;
  const int number = ((PyArray_Descr *)value)->type_num;
  return PyTypeNum_ISNUMBER(number) ? put_pair(words, end, DTYPE, number) : NULL;
}

PyObject *attrs_for(LoadedOp *op, PyObject *base, PyObject *keywords, PyObject *const *values,
                    Py_ssize_t skip) {
  uint64_t words[MOST_WORDS], *end = words + MOST_WORDS;
  uint64_t *next = put_sized(words, end, BASE, PyBytes_AS_STRING(base), PyBytes_GET_SIZE(base));
  for (Py_ssize_t i = 0; next && i < PyTuple_GET_SIZE(keywords); i++) {
    if (i == skip || !(next = put_value(next, end, PyTuple_GET_ITEM(keywords, i)))) continue;
    next = put_value(next, end, values[i]);
  }
  Key key = {words, next ? next - words : 0, 0};
  PyObject *attrs = next ? table_get(&op->spellings, &key) : NULL;
  if (attrs) return attrs;

  PyObject *named = dict_of(keywords, values);
  if (named && (skip < 0 || !PyDict_DelItem(named, PyTuple_GET_ITEM(keywords, skip)))) {
    attrs = pack(PyTuple_GET_ITEM(op->registration, 0), base, named);
  }
  Py_XDECREF(named);
  if (attrs && next && !table_put(&op->spellings, &key, attrs, PyBytes_GET_SIZE(attrs))) {
    Py_CLEAR(attrs);
  }
  return attrs;
}
