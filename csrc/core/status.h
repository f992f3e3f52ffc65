/* How C reports a failure: a status, and raw detail kept per thread. Python words the message. */
#ifndef MXSHIM_CORE_STATUS_H_
#define MXSHIM_CORE_STATUS_H_

#include "mxshim/value.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Marks a function that Python defines. build.py turns it into cffi's `extern "Python+C"`. */
#define MXSHIM_IN_PYTHON

/* cdef */
enum {
  MXSHIM_OK,
  MXSHIM_FAILED,             /* detail: the library's messages */
  MXSHIM_THREW,              /* detail: the exception's type and text, then any messages */
  MXSHIM_NO_MEMORY,
  MXSHIM_NO_WORKSPACE,       /* detail: the size asked for */
  MXSHIM_NEGATIVE_WORKSPACE, /* detail: the size asked for */
  MXSHIM_NOT_OFFERED,        /* detail: the service asked for */
  MXSHIM_BAD_SHAPE,
  MXSHIM_NULL_STATE,
  MXSHIM_WRONG_ARGUMENT,     /* detail: which, and how */
  MXSHIM_CLOSED,
  MXSHIM_TORN,               /* a call was in flight when the process forked */
  MXSHIM_DEADLOCK,
  MXSHIM_GAVE_UP,            /* a wait ran out of patience at exit */
  MXSHIM_SHUT,               /* the gate to Python is shut */
  MXSHIM_RAISED              /* by Python code: the failure holds the exception */
};

/* Records a copy of `detail` for this thread, and returns `status`. */
int mxshim_fail(int status, const char *detail);
const char *mxshim_failure_detail(void);
void mxshim_failure_clear(void);
/* The status of the failure that this thread has not cleared yet. */
int mxshim_failure_status(void);
/* The failure in words, from malloc. It stays in place. */
MXSHIM_IN_PYTHON char *mxshim_py_failure_text(void);
/* end cdef */

/* The failure in words, valid until the thread calls this again. */
const char *mxshim_failure_text(void);

typedef struct {
  int status;
  char *detail; /* from malloc */
  void *exception;
  MXShimDestroy release; /* for `exception` */
} MXShimFailure;

/* These two move a failure, with all that it owns, out of this thread and into it. */
MXShimFailure mxshim_failure_take(void);
int mxshim_failure_set(MXShimFailure failure);

#ifdef __cplusplus
}
#endif
#endif
