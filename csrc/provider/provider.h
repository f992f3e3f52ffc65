/* The library side of ABI 11, served by Python. exports.c holds the entry points, and this is what
 * they call. Functions that return an int return nonzero for success, as the ABI's do. */
#ifndef MXSHIM_PROVIDER_PROVIDER_H_
#define MXSHIM_PROVIDER_PROVIDER_H_

#include "host/internal.h"

/* cdef */
/* A token is a definition's address, or with LISTED its index in the list, above these two flags.
 * BACKWARD marks a stateless operator's backward kernel. */
#define MXSHIM_TOKEN_BACKWARD 1
#define MXSHIM_TOKEN_LISTED 2

MXSHIM_IN_PYTHON int mxshim_py_count(void);
MXSHIM_IN_PYTHON const MXShimOp *mxshim_py_registration(int index);
MXSHIM_IN_PYTHON void mxshim_py_meet_thread(int of_other_host);
void *malloc(size_t size);

/* `address` is that of the vectorcall module's MXShimServer. */
void mxshim_provide(uintptr_t address);
/* Refuses new instances, and destroys those that other threads made while the rest were closing. */
void mxshim_close_late_instances(void);
/* end cdef */

typedef struct {
  MXShimToken token;
  MXShimStrings keys, values;
  int count;
} MXShimRequest;

typedef struct {
  unsigned **rows;
  int *ndims;
  int count;
} MXShimShapes;

typedef struct {
  const int64_t **shapes;
  const int *ndims;
  void **data;
  const int *dtypes;
  int count;
} MXShimTensors;

typedef struct {
  int is_forward;
  MXShimTensors inputs, outputs;
  const MXShimRun *run; /* NULL unless the host is ours */
} MXShimWork;

typedef struct {
  char head[16]; /* MXNet looks here for a CustomStatefulOp's `created` flag, in byte 9 */
  MXShimOwner *owner; /* of its kernel */
} MXShimProvidedState;

/* What is written against Python's C API, in csrc/python/provider. Each takes the GIL itself. */
typedef struct {
  int (*arity)(const MXShimRequest *request, int *num_inputs, int *num_outputs);
  int (*mutated)(const MXShimRequest *request, int **indices, int *count);
  int (*dtypes)(const MXShimRequest *request, int *inputs, int num_inputs, int *outputs,
                int num_outputs);
  int (*shapes)(const MXShimRequest *request, const MXShimShapes *given, MXShimShapes *inputs,
                MXShimShapes *outputs);
  void *(*create)(const MXShimRequest *request);
  int (*run)(void *kernel, const MXShimWork *work);
  int (*run_stateless)(const MXShimRequest *request, const MXShimWork *work);
  MXShimDestroy destroy;
  int (*knows_thread)(void); /* whether Python has a state for this thread; it needs no GIL */
} MXShimServer;

#endif
