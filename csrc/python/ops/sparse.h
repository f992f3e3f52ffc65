/* Sparse tensors, as the files that read, check and allocate them see them. */
#ifndef MXSHIM_PYTHON_OPS_SPARSE_H_
#define MXSHIM_PYTHON_OPS_SPARSE_H_

#include "python/ops/ops.h"

/* A tensor's arrays, each with a reference of its own. Only CSR has an `indptr`. */
typedef struct {
  PyArrayObject *data, *indices, *indptr;
} Parts;

/* A status, and what MXShimFault would call its `got`. */
typedef struct {
  int status;
  int64_t got;
} Verdict;

/* A pass over this many indices is long enough to release the GIL for. */
enum { LONG_PASS = 1 << 16 };

/* sparse_indices.c, which needs no GIL. */
typedef struct {
  int64_t *values;
  const int32_t *narrow; /* If this is not NULL, the check fills `values` from it. */
  int64_t size;
} Indices;
/* Gives MXSHIM_OK, MXSHIM_BAD_INDPTR, MXSHIM_INDEX_OUT_OF_RANGE or, if `needs_order`,
 * MXSHIM_UNORDERED. `indptr` is NULL for one row. `arch` is as in simd/evaluate.h. */
Verdict check_indices(Indices indices, const Indices *indptr, int64_t bound, bool needs_order,
                      int arch);

/* sparse_parts.c */
extern struct PartNames {
  PyObject *data, *indices, *indptr, *shape, *format, *csr;
} part_names;
void parts_clear(Parts *parts);
/* Puts a view of its first rows in place of `*array`, if it has more. */
bool keep_first_rows(PyArrayObject **array, npy_intp count);
/* Checks them, drops their spare room and widens their indices. MXSHIM_RAISED is an exception. */
Verdict parts_check(Parts *parts, MXShimSpec whole, bool needs_order);

#endif
