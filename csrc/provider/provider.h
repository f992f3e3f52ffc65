/* The library side of ABI 11, served by Python. exports.c holds the entry points, and this is what
 * they call. Functions that return an int return nonzero for success, as the ABI's do. */
#ifndef MXSHIM_PROVIDER_PROVIDER_H_
#define MXSHIM_PROVIDER_PROVIDER_H_

#include "host/internal.h"

/* cdef */
/* The one bit of a token that C reads: it marks a stateless operator's backward kernel. */
#define MXSHIM_TOKEN_BACKWARD 1

typedef struct {
  MXShimToken token;
  MXShimStrings keys, values;
  int count;
} MXShimRequest;

/* Asked once for each new signature, so cffi is quick enough. Arrays come from malloc. */
MXSHIM_IN_PYTHON int mxshim_py_count(void);
MXSHIM_IN_PYTHON const MXShimOp *mxshim_py_registration(int index);
MXSHIM_IN_PYTHON int mxshim_py_arity(const MXShimRequest *request, int *inputs, int *outputs);
MXSHIM_IN_PYTHON int mxshim_py_mutated(const MXShimRequest *request, int **indices, int *count);
MXSHIM_IN_PYTHON int mxshim_py_dtypes(const MXShimRequest *request, int *inputs, int num_inputs,
                                      int *outputs, int num_outputs);
MXSHIM_IN_PYTHON int mxshim_py_shapes(const MXShimRequest *request, unsigned **in_shapes,
                                      int *in_ndims, int num_inputs, unsigned ***new_in_shapes,
                                      int **new_in_ndims, unsigned ***out_shapes, int **out_ndims,
                                      int num_outputs);
void *malloc(size_t size);
void free(void *pointer);

/* `address` is that of the vectorcall module's MXShimKernelRunner. */
void mxshim_provide(uintptr_t address);
/* end cdef */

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

/* What runs on every call, and so is written against Python's C API. A `kernel` is one strong
 * reference to a Python object. Each takes the GIL itself. */
typedef struct {
  void *(*create)(const MXShimRequest *request);
  int (*run)(void *kernel, const MXShimWork *work);
  int (*run_stateless)(const MXShimRequest *request, const MXShimWork *work);
  MXShimDestroy destroy;
} MXShimKernelRunner;

#endif
