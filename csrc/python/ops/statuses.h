/* The faults of a call from Python, beyond those of mxshim/host.h. mxshim.host.messages words both.
 */
#ifndef MXSHIM_PYTHON_OPS_STATUSES_H_
#define MXSHIM_PYTHON_OPS_STATUSES_H_

/* cdef */
enum {
  MXSHIM_UNREADABLE = 100, /* index; exception: the adapter's */
  MXSHIM_UNFIT_RESULT,     /* index; exception: the adapter's */
  MXSHIM_TWO_LIBRARIES,    /* index */
  MXSHIM_TWO_DEVICES,      /* index; got: an operand on the other device */
  MXSHIM_SPARSE_WITH_FOREIGN,
  MXSHIM_SPARSE_RESULT_FOR_FOREIGN,
  MXSHIM_STATE_DEVICE,
  MXSHIM_SPARSE_OUT,
  MXSHIM_OUT_COUNT,
  MXSHIM_UNLIKE_PLAN,      /* index */
  MXSHIM_WRITES_COPY,      /* index */
  MXSHIM_WRITES_READ_ONLY, /* index */
  MXSHIM_WRITES_EXPANDED,  /* index */
  MXSHIM_WRITES_SHARED,    /* index; got: the other operand */
  /* A kernel misused alloc_sparse. */
  MXSHIM_NOT_SPARSE_OUTPUT,  /* got: the output that it named */
  MXSHIM_BAD_SPARSE_REQUEST, /* index; got, wanted: the lengths of indices and indptr it named */
  /* A sparse tensor's arrays are not as kernels expect. mxshim.sparse words these. */
  MXSHIM_NOT_INDICES,        /* got: 0 for the indices, or 1 for the indptr */
  MXSHIM_UNFIT_DATA,
  MXSHIM_BAD_INDPTR,         /* index; got: the number of stored elements */
  MXSHIM_INDEX_OUT_OF_RANGE, /* index; got: the first such index */
  MXSHIM_UNORDERED
};

/* What a call keeps for its backward. */
enum {
  MXSHIM_KEEP_NOTHING,
  /* The very arrays that the kernel saw, as a state may point into them. A mutated input is seen
   * as a copy, since later calls will change it again. */
  MXSHIM_KEEP_OPERANDS,
  /* Copies, which the kernel saw in place of every input and output. */
  MXSHIM_KEEP_COPIES,
  /* Operands on the CPU, and copies on a GPU, where a change could not be noticed without a wait.
   * An operator with no backward kernel is refused before it runs. */
  MXSHIM_KEEP_FOR_PULLBACK
};

enum { MXSHIM_ANY_DEVICE = -2, MXSHIM_ON_CPU = -1 }; /* in place of a GPU's number */
#define MXSHIM_MAX_ATTRS_SIZE 1048576
/* end cdef */

#endif
