/* From a call's keywords to its attributes: each name and each value in UTF-8, ending in a NUL.
 * Plain values are spelt here, and any other by Python. */
#include "python/ops/ops.h"

#include <numpy/arrayscalars.h>

size_t spell_float(double number, char *text);

typedef struct {
  PyObject *op_name, *bytes;
  PyObject *definition; /* a Python operator's, or NULL */
  Py_ssize_t size;
} Text;

/* Gives false with no exception if the whole would be too long. `bytes` must have no NUL. */
static bool append_bytes(Text *text, const char *bytes, Py_ssize_t size) {
  const Py_ssize_t end = text->size + size + 1;
  if (end > MXSHIM_MAX_ATTRS_SIZE) return false;
  if (end > PyBytes_GET_SIZE(text->bytes) && _PyBytes_Resize(&text->bytes, 2 * end)) return false;
  memcpy(PyBytes_AS_STRING(text->bytes) + text->size, bytes, size);
  PyBytes_AS_STRING(text->bytes)[end - 1] = 0;
  text->size = end;
  return true;
}

/* Gives false with no exception if the string has a NUL, too. */
static bool append(Text *text, PyObject *string) {
  const bool ascii = PyUnicode_IS_COMPACT_ASCII(string);
  PyObject *encoded = ascii ? NULL : PyUnicode_AsEncodedString(string, "utf-8", "surrogateescape");
  if (!ascii && !encoded) return false;
  const char *bytes = ascii ? PyUnicode_DATA(string) : PyBytes_AS_STRING(encoded);
  const Py_ssize_t size = ascii ? PyUnicode_GET_LENGTH(string) : PyBytes_GET_SIZE(encoded);
  const bool ok = !memchr(bytes, 0, size) && append_bytes(text, bytes, size);
  Py_XDECREF(encoded);
  return ok;
}

/* A plain value never changes, and is spelt as `str` spells it. */
static bool is_plain(PyObject *value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value) ||
         PyBool_Check(value) || value == Py_None;
}

static PyObject *spell(const Text *text, PyObject *name, PyObject *value) {
  const Py_ssize_t room = MXSHIM_MAX_ATTRS_SIZE - text->size;
  /* Only a number always reads as itself. For the rest, the operator knows how it will be read. */
  if (text->definition && !PyLong_CheckExact(value) && !PyFloat_CheckExact(value)) {
    return PyObject_CallMethod(text->definition, "spell", "OOn", name, value, room);
  }
  if (is_plain(value)) return PyObject_Str(value);
  return PyObject_CallFunction(hooks.spell, "On", value, room);
}

static bool append_attribute(Text *text, PyObject *name, PyObject *value) {
  char digits[32];
  const size_t size = PyFloat_CheckExact(value) ? spell_float(PyFloat_AS_DOUBLE(value), digits) : 0;
  PyObject *spelt = size ? NULL : spell(text, name, value);
  const bool ok = (size || spelt) && append(text, name) &&
                  (size ? append_bytes(text, digits, size) : append(text, spelt));
  if (!ok) {
    if (PyErr_Occurred()) exception_record_current();
    else mxshim_fault_clear();
    PyObject *refuse = hooks.refuse_attribute;
    succeeded(PyObject_CallFunctionObjArgs(refuse, text->op_name, name, spelt, NULL));
    mxshim_fault_clear();
  }
  Py_XDECREF(spelt);
  return ok;
}

static PyObject *pack_flat(PyObject *op_name, PyObject *definition, PyObject *names,
                           PyObject *const *values, Py_ssize_t skip) {
  Text text = {op_name, PyBytes_FromStringAndSize(NULL, 32), definition, 0};
  bool ok = text.bytes;
  for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(names); i++) {
    ok = i == skip || append_attribute(&text, PyTuple_GET_ITEM(names, i), values[i]);
  }
  if (!ok || _PyBytes_Resize(&text.bytes, text.size)) Py_CLEAR(text.bytes);
  return text.bytes;
}

/* The keywords add to the attributes in `base`, or replace them. Python flattens those with any
 * that are inside `attrs=`. MXNet kept `name=` for itself, so only a Python operator takes it. */
static PyObject *pack(PyObject *op_name, PyObject *definition, PyObject *base, PyObject *keywords,
                      PyObject *const *values, Py_ssize_t skip) {
  if (definition == Py_None) definition = NULL;
  const Py_ssize_t name = definition ? -1 : find_keyword(keywords, "name");
  if (!PyBytes_GET_SIZE(base) && name < 0 && find_keyword(keywords, "attrs") < 0) {
    return pack_flat(op_name, definition, keywords, values, skip);
  }
  PyObject *named = dict_of(keywords, values), *flat = NULL, *attrs = NULL;
  if (named && (skip < 0 || !PyDict_DelItem(named, PyTuple_GET_ITEM(keywords, skip))) &&
      (name < 0 || !PyDict_DelItem(named, PyTuple_GET_ITEM(keywords, name)))) {
    flat = PyObject_CallFunctionObjArgs(hooks.merge, op_name, base, named, NULL);
  }
  PyObject *names, *items;
  if (flat && PyArg_ParseTuple(flat, "O!O!", &PyTuple_Type, &names, &PyTuple_Type, &items)) {
    attrs = pack_flat(op_name, definition, names, PySequence_Fast_ITEMS(items), -1);
  }
  Py_XDECREF(named);
  Py_XDECREF(flat);
  return attrs;
}

/* pack(op_name, definition, base, /, **keywords) */
PyObject *attrs_pack(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                     PyObject *keywords) {
  if (count != 3 || !PyBytes_Check(args[2])) return PyErr_BadArgument(), NULL;
  if (!keywords) return Py_NewRef(args[2]);
  return pack(args[0], args[1], args[2], keywords, args + 3, -1);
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

/* Waiting for an inner container's lock drops the outer one's, so another thread may change that.
 * These two then hold each item that could make them wait, and count as they go. */
static inline uint64_t *put_item(uint64_t *words, const uint64_t *end, PyObject *item) {
  Py_INCREF(item);
  words = put_value(words, end, item);
  Py_DECREF(item);
  return words;
}

static uint64_t *put_items(uint64_t *words, const uint64_t *end, int tag, PyObject *sequence) {
  words = put_pair(words, end, tag, PySequence_Fast_GET_SIZE(sequence));
  for (Py_ssize_t i = 0; words && i < PySequence_Fast_GET_SIZE(sequence); i++) {
    words = put_item(words, end, PySequence_Fast_GET_ITEM(sequence, i));
  }
  return words;
}

static uint64_t *put_dict(uint64_t *words, const uint64_t *end, PyObject *dict) {
  words = put_pair(words, end, DICT, PyDict_GET_SIZE(dict));
  PyObject *name, *item;
  for (Py_ssize_t position = 0; words && PyDict_Next(dict, &position, &name, &item);) {
    words = PyUnicode_CheckExact(name) ? put_value(words, end, name) : NULL;
    if (words) words = put_item(words, end, item);
  }
  return words;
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
  if (type == &PyTuple_Type) return put_items(words, end, TUPLE, value);
  if (type == &PyList_Type || type == &PyDict_Type) {
    const bool is_list = type == &PyList_Type;
    LOCKED(value) {
      words = is_list ? put_items(words, end, LIST, value) : put_dict(words, end, value);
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
  const PyArray_Descr *dtype = (PyArray_Descr *)value;
  if (!PyTypeNum_ISNUMBER(dtype->type_num)) return NULL;
  return put_pair(words, end, DTYPE, dtype->type_num << 8 | dtype->byteorder);
}

/* A loop passes the very same objects each time, so a lane holds the latest that it has seen
 * twice running: a tuple of these three and then the values, if those are all plain. */
enum { LATEST_ATTRS, LATEST_BASE, LATEST_NAMES, LATEST_VALUES };

static bool hold_latest(Latest *lane, PyObject *attrs, PyObject *base, PyObject *keywords,
                        PyObject *const *values, Py_ssize_t skip) {
  const Py_ssize_t count = PyTuple_GET_SIZE(keywords);
  for (Py_ssize_t i = 0; i < count; i++) {
    if (i != skip && !is_plain(values[i])) return true;
  }
  PyObject *latest = PyTuple_New(LATEST_VALUES + count), *const head[] = {attrs, base, keywords};
  for (Py_ssize_t i = -LATEST_VALUES; latest && i < count; i++) {
    PyObject *item = i < 0 ? head[LATEST_VALUES + i] : i == skip ? Py_None : values[i];
    PyTuple_SET_ITEM(latest, LATEST_VALUES + i, Py_NewRef(item));
  }
  slot_put(&lane->keywords, latest);
  return latest != NULL;
}

static bool are_latest(PyObject *latest, PyObject *base, PyObject *keywords,
                       PyObject *const *values, Py_ssize_t skip) {
  const Py_ssize_t count = PyTuple_GET_SIZE(keywords);
  PyObject *names = PyTuple_GET_ITEM(latest, LATEST_NAMES);
  bool same = PyTuple_GET_ITEM(latest, LATEST_BASE) == base && PyTuple_GET_SIZE(names) == count;
  for (Py_ssize_t i = 0; same && i < count; i++) {
    same = PyTuple_GET_ITEM(names, i) == PyTuple_GET_ITEM(keywords, i) &&
           (PyTuple_GET_ITEM(latest, LATEST_VALUES + i) == values[i] || i == skip);
  }
  return same;
}

NOINLINE static PyObject *look_up(LoadedOp *op, Latest *lane, PyObject *base, PyObject *keywords,
                                  PyObject *const *values, Py_ssize_t skip) {
  uint64_t words[MOST_WORDS], *end = words + MOST_WORDS;
  uint64_t *next = put_sized(words, end, BASE, PyBytes_AS_STRING(base), PyBytes_GET_SIZE(base));
  for (Py_ssize_t i = 0; next && i < PyTuple_GET_SIZE(keywords); i++) {
    if (i == skip || !(next = put_value(next, end, PyTuple_GET_ITEM(keywords, i)))) continue;
    next = put_value(next, end, values[i]);
  }
  Key key = {words, next ? next - words : 0, 0};
  PyObject *attrs = NULL;
  LOCKED(op) attrs = next ? table_get(&op->spellings, &key) : NULL;
  const bool repeats = attrs && atomic_load_explicit(&lane->attrs, memory_order_relaxed) == attrs;
  atomic_store_explicit(&lane->attrs, attrs, memory_order_relaxed);
  if (repeats && !hold_latest(lane, attrs, base, keywords, values, skip)) Py_CLEAR(attrs);
  if (attrs || repeats) return attrs;

  PyObject *const *fields = PySequence_Fast_ITEMS(op->registration);
  attrs = pack(fields[REGISTRATION_NAME], fields[REGISTRATION_DEFINITION], base, keywords, values,
               skip);
  if (!attrs || !next) return attrs;
  LOCKED(op) {
    if (!table_put(&op->spellings, &key, attrs, PyBytes_GET_SIZE(attrs))) Py_CLEAR(attrs);
  }
  return attrs;
}

PyObject *attrs_of_keywords(LoadedOp *op, Latest *lane, PyObject *base, PyObject *keywords,
                            PyObject *const *values, Py_ssize_t skip, PyObject **holder) {
  PyObject *latest = *holder = slot_take(&lane->keywords);
  if (latest && are_latest(latest, base, keywords, values, skip)) {
    return PyTuple_GET_ITEM(latest, LATEST_ATTRS);
  }
  if (latest) slot_put(&lane->keywords, latest);
  return *holder = look_up(op, lane, base, keywords, values, skip);
}

void attrs_done(Latest *lane, PyObject *holder) {
  if (PyTuple_CheckExact(holder)) slot_put(&lane->keywords, holder);
  else Py_DECREF(holder);
}
