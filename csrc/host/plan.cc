#include "host/plan.h"

#include <algorithm>
#include <cstdlib>
#include <new>

namespace mxshim {

MXShimPlan *new_plan(const MXShimQuery &query, int num_attrs, const char *const *keys_then_values,
                     MXShimToken token, const Tensors &tensors) {
  const int count = tensors.num_inputs + tensors.num_outputs;
  size_t num_dimensions = 0;
  for (int i = 0; i < count; i++) num_dimensions += tensors.specs[i].ndim;
  const size_t size = sizeof(MXShimPlan) + 8 * (2 * num_attrs + 3 * count + num_dimensions) +
                      (4 * sizeof(int) + sizeof(bool)) * count + query.attrs_size;
  auto *plan = static_cast<MXShimPlan *>(std::malloc(size));
  if (!plan) throw std::bad_alloc();

  // The lists follow one another, widest items first, so that each is aligned.
  char *next = reinterpret_cast<char *>(plan + 1), *attrs;
  auto carve = [&](auto *&list, size_t length) {
    list = reinterpret_cast<std::remove_reference_t<decltype(list)>>(next);
    next += length * sizeof *list;
  };
  int64_t *dimensions;
  carve(plan->keys_then_values, 2 * num_attrs), carve(plan->devices, count);
  carve(plan->shapes, count), carve(plan->sizes, count), carve(dimensions, num_dimensions);
  carve(plan->ndims, count), carve(plan->dtypes, count), carve(plan->storage, count);
  carve(plan->device_ids, count), carve(plan->written, count), carve(attrs, query.attrs_size);

  plan->op = query.op, plan->options = query.options, plan->token = token, plan->gpu = query.gpu;
  plan->num_inputs = tensors.num_inputs, plan->num_outputs = tensors.num_outputs;
  plan->is_backward = plan->is_sparse = plan->mutates = false;
  plan->has_specs = query.inputs;
  plan->references = 1, plan->size = size;
  plan->attrs = attrs, plan->attrs_size = query.attrs_size, plan->num_attrs = num_attrs;
  std::copy_n(query.attrs, query.attrs_size, attrs);
  for (int i = 0; i < 2 * num_attrs; i++) {
    plan->keys_then_values[i] = attrs + (keys_then_values[i] - query.attrs);
  }
  for (int i = 0; i < count; i++) {
    const auto [shape, ndim, dtype] = tensors.specs[i];
    size_t bytes = tensors.storage[i] ? 0 : mxshim_item_size(dtype);
    plan->shapes[i] = dimensions;
    for (int axis = 0; axis < ndim; axis++) bytes *= *dimensions++ = shape[axis];
    plan->sizes[i] = bytes, plan->ndims[i] = ndim, plan->dtypes[i] = dtype;
    plan->devices[i] = query.gpu < 0 ? "cpu" : "gpu";
    plan->device_ids[i] = std::max(query.gpu, 0);
    plan->is_sparse |= (plan->storage[i] = tensors.storage[i]) != MXSHIM_DENSE;
    plan->written[i] = i >= plan->num_inputs || tensors.written[i];
    plan->mutates |= i < plan->num_inputs && plan->written[i];
  }
  return plan;
}

}  // namespace mxshim

int mxshim_num_outputs(const MXShimPlan *plan) { return plan->num_outputs; }

MXShimSpec mxshim_output(const MXShimPlan *plan, int index) {
  return mxshim_spec_at(plan, plan->num_inputs + index);
}

int mxshim_mutates(const MXShimPlan *plan, int input) { return plan->written[input]; }

void mxshim_plan_free(MXShimPlan *plan) {
  if (!plan) return;
  const bool only = __atomic_load_n(&plan->references, __ATOMIC_ACQUIRE) == 1;
  if (only || !__atomic_sub_fetch(&plan->references, 1, __ATOMIC_ACQ_REL)) std::free(plan);
}
