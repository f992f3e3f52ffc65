/* How C reports a failure: a status, and raw detail kept per thread. Python words the message. */
#ifndef MXSHIM_CORE_STATUS_H_
#define MXSHIM_CORE_STATUS_H_

#ifdef __cplusplus
extern "C" {
#endif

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
  MXSHIM_CLOSED,
  MXSHIM_TORN,               /* a call was in flight when the process forked */
  MXSHIM_DEADLOCK,
  MXSHIM_GAVE_UP             /* a wait ran out of patience at exit */
};

/* Records a copy of `detail` for this thread, and returns `status`. */
int mxshim_fail(int status, const char *detail);
const char *mxshim_failure_detail(void);
void mxshim_failure_clear(void);
/* end cdef */

/* The status of the failure that this thread has not cleared yet. */
int mxshim_failure_status(void);

#ifdef __cplusplus
}
#endif
#endif
