// Laying out a plan, once inference has settled every tensor.
#ifndef MXSHIM_HOST_PLAN_H_
#define MXSHIM_HOST_PLAN_H_

#include "host/internal.h"

namespace mxshim {

// Each list has the inputs, then the outputs.
struct Tensors {
  int num_inputs, num_outputs;
  MXShimSpec *specs;
  int *storage;
  bool *written;
};

// `keys_then_values` points into the query's attributes. Throws std::bad_alloc.
MXShimPlan *new_plan(const MXShimQuery &query, int num_attrs, const char *const *keys_then_values,
                     MXShimToken token, const Tensors &tensors);

}  // namespace mxshim
#endif
