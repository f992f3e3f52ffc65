/* The same three functions as in tvm_ops.cc. */
#include "mxshim/packed.h"

static MXSHIM_PACKED(add_ints) {
  MXSHIM_EXPECT(MXSHIM_INT, MXSHIM_INT);
  result->v_int64 = values[0].v_int64 + values[1].v_int64;
  *result_code = MXSHIM_INT;
  return 0;
}

static MXSHIM_PACKED(apply) {
  MXSHIM_EXPECT(MXSHIM_FUNCTION, MXSHIM_INT);
  return mxshim_runtime->call(values[0].v_handle, values + 1, codes + 1, 1, result, result_code);
}

static MXSHIM_PACKED(count_axes) {
  MXSHIM_EXPECT(MXSHIM_ARRAY, MXSHIM_ARRAY, MXSHIM_ARRAY);
  for (int i = 0; i < 3; i++) result->v_int64 += ((DLTensor *)values[i].v_handle)->ndim;
  *result_code = MXSHIM_INT;
  return 0;
}

MXSHIM_EXPORT(MXSHIM_FUNCTION_NAMED("add_ints", add_ints), MXSHIM_FUNCTION_NAMED("apply", apply),
              MXSHIM_FUNCTION_NAMED("count_axes", count_axes))
