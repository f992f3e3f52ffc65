/* What the two files about packed functions share. */
#ifndef MXSHIM_PYTHON_PACKED_H_
#define MXSHIM_PYTHON_PACKED_H_

#include "python/fastcall.h"

#include "packed/runtime.h"

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  MXShimFunction *native; /* one reference */
  PyObject *callable;     /* what `native` calls, if that is Python */
  bool foreign;           /* libmxnet's, which knows nothing of our references */
} Function;

extern const MXShimPackedApi *packed;
extern PyObject *end_loan_in_python;

/* Takes over one reference. */
PyObject *function_wrap(PyTypeObject *type, MXShimFunction *native);
MXShimFunction *closure_new(PyObject *callable);

enum { AS_RESULT = -1 }; /* in place of an argument's position */

/* Gives a value with a reference of its own, or else one without and ~code. Text points into
 * `object`, and bytes into `bytes`. */
bool value_encode(PyObject *object, int position, MXNetValue *value, int *code,
                  MXNetByteArray *bytes);
/* Borrows `value`, whose reference `source`, if it is not NULL, has just returned. */
PyObject *value_decode(MXNetValue value, int code, int position, PyObject *source);
/* Releases, with the GIL held. */
void value_release(MXNetValue value, int code);

#endif
