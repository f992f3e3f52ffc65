/* What the files about packed functions share. */
#ifndef MXSHIM_PYTHON_PACKED_H_
#define MXSHIM_PYTHON_PACKED_H_

#include "python/fastcall.h"

#include "packed/runtime.h"

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  MXShimFunction *native; /* one reference */
  PyObject *callable;     /* what `native` calls, if that is Python */
  bool foreign;           /* it is libmxnet's, which never retains or releases our values */
  char release_gil;
} Function;

extern const MXShimRuntime *runtime;
extern PyObject *end_loan_in_python;
extern PyTypeObject *function_class;

/* Returns a Function that takes over one of the caller's references to `native`. */
PyObject *function_wrap(PyTypeObject *type, MXShimFunction *native);
MXShimFunction *closure_new(PyObject *callable);

/* Takes over a reference to a function of libmxnet's, and gives one whose call is `libmxnet_call`,
 * which refuses the type codes that would abort the process. */
MXShimFunction *libmxnet_guard(MXShimFunction *unguarded);
int libmxnet_call(void *unguarded, const MXNetValue *values, const int *codes, int count,
                  MXNetValue *result, int *result_code);
/* Tells whether `value` needs no conversion. */
bool libmxnet_takes(PyObject *value);
/* Returns a tuple of `args` as MXNet's own binding would send them, by `function._convert`. */
PyObject *libmxnet_arguments(PyObject *function, PyObject *const *args, Py_ssize_t count);

enum { AS_RESULT = -1 }; /* in place of an argument's position */

/* Converts `object` to a value that the caller must release. A value that is only lent must not be
 * released, and its `*code` is the complement of its type code to say so. A str's value points into
 * `object`, and that of a bytes object points to `*bytes`. */
bool value_encode(PyObject *object, int position, MXNetValue *value, int *code,
                  MXNetByteArray *bytes);
/* Converts `value`, unless it is an int, and leaves its reference with the caller. `source` is the
 * function that returned it, or NULL for an argument. */
PyObject *value_decode(MXNetValue value, int code, int position, PyObject *source);

/* These two take the commonest values with no call, and leave the rest to the two above. */
static inline bool encode(PyObject *object, int position, MXNetValue *value, int *code,
                          MXNetByteArray *bytes) {
#if PY_VERSION_HEX >= 0x030c0000
  if (PyLong_CheckExact(object) && PyUnstable_Long_IsCompact((PyLongObject *)object)) {
    value->v_int64 = PyUnstable_Long_CompactValue((PyLongObject *)object), *code = MXSHIM_INT;
    return true;
  }
#endif
  /* An argument outlives its call, so a Function among them needs no reference of its own. */
  if (position == AS_RESULT || !Py_IS_TYPE(object, function_class)) {
    return value_encode(object, position, value, code, bytes);
  }
  value->v_handle = ((Function *)object)->native, *code = ~MXSHIM_FUNCTION;
  return true;
}

static inline PyObject *decode(MXNetValue value, int code, int position, PyObject *source) {
  return code == MXSHIM_INT ? PyLong_FromLongLong(value.v_int64)
                            : value_decode(value, code, position, source);
}

/* Drops one reference. The caller holds the GIL, which is released around a destructor in C. */
void value_release(MXNetValue value, int code);

#endif
