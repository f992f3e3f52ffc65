/* Recording the calling thread's fault, which mxshim/host.h lets anyone read. */
#ifndef MXSHIM_CORE_FAULT_H_
#define MXSHIM_CORE_FAULT_H_

#include "mxshim/host.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Marks a function that Python defines. build.py turns it into cffi's `extern "Python+C"`. */
#define MXSHIM_IN_PYTHON

/* cdef */
/* Records a fault with a copy of `detail`, and returns `status`. */
int mxshim_fail(int status, const char *detail);

/* Gives the thread's fault in words, from malloc, and leaves it in place. */
MXSHIM_IN_PYTHON char *mxshim_py_fault_text(void);
void mxshim_word_faults_with(char *(*text)(void));
/* end cdef */

/* These keep rare paths out of the way of the usual one, whose speed follows its size. */
#define MXSHIM_COLD __attribute__((cold, noinline))
#define MXSHIM_USUALLY(condition) __builtin_expect(!!(condition), 1)
#define MXSHIM_RARELY(condition) __builtin_expect(!!(condition), 0)
MXSHIM_COLD int mxshim_fail(int status, const char *detail);

/* These record a fault about one tensor, and return `status`. */
MXSHIM_COLD int mxshim_fail_at(int status, int index, int64_t got, int64_t wanted);
MXSHIM_COLD int mxshim_fail_on_shape(int status, int index, MXShimSpec spec);

/* The thread's fault, for adding to one that has just been recorded. */
MXShimFault *mxshim_fault_to_amend(void);

/* These two move a fault, with all that it owns, out of this thread and into it. */
MXShimFault mxshim_fault_take(void);
int mxshim_fault_set(MXShimFault fault);

/* The fault in words, for callers that are not Python. It is valid until the thread asks again. */
const char *mxshim_fault_text(void);

#ifdef __cplusplus
}
#endif
#endif
