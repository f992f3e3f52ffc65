// The entry points that `mxshim build` links into an operator library. They have the SDK's names
// and ABI, but keep their containers between calls. This folder is C++11, as the SDK is.
#include <mxnet/lib_api.h>

#if MX_LIBRARY_VERSION == 11
#include "messages.h"
#define messages mxshim_sdk::instead_of(messages)
#define _msgGet static sdk_message
#endif

// The SDK's source supplies everything else. Its versions of our entry points become unused static
// functions, which the compiler drops.
#define _opCallFree static sdk_free
#define _opCallParseAttrs static sdk_parse_attrs
#define _opCallInferType static sdk_infer_type
#define _opCallInferSType static sdk_infer_stype
#define _opCallInferShape static sdk_infer_shape
#define _opCallMutateInputs static sdk_mutate_inputs
#define _opCallCreateOpState static sdk_create_state
#define _opCallFCompute static sdk_compute
#define _opCallFStatefulCompute static sdk_stateful_compute
#include <mxshim_sdk_source.cc>
#undef messages
#undef _msgGet
#undef _opCallFree
#undef _opCallParseAttrs
#undef _opCallInferType
#undef _opCallInferSType
#undef _opCallInferShape
#undef _opCallMutateInputs
#undef _opCallCreateOpState
#undef _opCallFCompute
#undef _opCallFStatefulCompute

#include "decimals.h"
#include "frame.h"
#include "results.h"

using namespace mxshim_sdk;

#if MX_LIBRARY_VERSION == 11
void _msgGet(int index, const char **text) {
  *text = (texts_read.add() = message_at(index).str()).c_str();
}
#endif

void _opCallFree(void *array) { free_result(array); }

int _opCallParseAttrs(ext::parseAttrs_t parse, Texts keys, Texts values, int num_attrs,
                      int *num_in, int *num_out) {
  FrameLoan frame;
  return parse(frame.attrs(keys, values, num_attrs), num_in, num_out);
}

int _opCallInferType(ext::inferType_t infer, Texts keys, Texts values, int num_attrs,
                     int *in_types, int num_in, int *out_types, int num_out) {
  FrameLoan frame;
  Codes in(frame->in_codes, in_types, num_in), out(frame->out_codes, nullptr, num_out);
  const int status = infer(frame.attrs(keys, values, num_attrs), in.get(), out.get());
  if (status) {
    in.copy_to(in_types, num_in);
    out.copy_to(out_types, num_out);
  }
  return status;
}

int _opCallInferSType(ext::inferSType_t infer, Texts keys, Texts values, int num_attrs,
                      int *in_stypes, int num_in, int *out_stypes, int num_out) {
  return _opCallInferType(infer, keys, values, num_attrs, in_stypes, num_in, out_stypes, num_out);
}

int _opCallInferShape(ext::inferShape_t infer, Texts keys, Texts values, int num_attrs,
                      unsigned **shapes, int *ndims, int num_in, unsigned ***in_shapes,
                      int **in_ndims, unsigned ***out_shapes, int **out_ndims, int num_out) {
  FrameLoan frame;
  Shapes in(frame->in_shapes, shapes, ndims, num_in), out(frame->out_shapes, num_out);
  const int status = infer(frame.attrs(keys, values, num_attrs), in.get(), out.get());
  if (!status) return status;
  Results results;
  results.add(*in.get(), num_in, in_shapes, in_ndims);
  try {
    results.add(*out.get(), num_out, out_shapes, out_ndims);
  } catch (...) {
    free_shapes(in_shapes, in_ndims, num_in);
    throw;
  }
  return status;
}

int _opCallMutateInputs(ext::mutateInputs_t mutate, Texts keys, Texts values, int num_attrs,
                        int **indices, int *count) {
  FrameLoan frame;
  Codes found(frame->out_codes, nullptr, 0);
  const int status = mutate(frame.attrs(keys, values, num_attrs), found.get());
  if (status) {
    *indices = Results().copy(*found.get());
    *count = found.get()->size();
  }
  return status;
}

int _opCallCreateOpState(ext::createOpState_t create, Texts keys, Texts values, int num_attrs,
                         const char *device, int device_id, unsigned **shapes, int *ndims,
                         int num_in, const int *types, void **state) {
  FrameLoan frame;
  Shapes in(frame->in_shapes, shapes, ndims, num_in);
  return create(frame.attrs(keys, values, num_attrs), ext::MXContext(device, device_id), *in.get(),
                std::vector<int>(types, types + num_in),
                reinterpret_cast<ext::CustomStatefulOp **>(state));
}

// Both compute entry points end with these parameters, and begin with this prologue.
#define COMPUTE_PARAMETERS                                                                       \
  const int64_t **in_shapes, int *in_ndims, void **in_data, int *in_types, size_t *in_versions,  \
      const char **in_devices, int *in_ids, int num_in, const int64_t **out_shapes,              \
      int *out_ndims, void **out_data, int *out_types, size_t *out_versions,                     \
      const char **out_devices, int *out_ids, int num_out, ext::xpu_malloc_t cpu_malloc,         \
      void *cpu_context, ext::xpu_malloc_t gpu_malloc, void *gpu_context, void *stream,          \
      ext::sparse_malloc_t sparse_malloc, void *sparse_context, int *in_stypes, int *out_stypes, \
      void **in_indices, void **out_indices, void **in_indptr, void **out_indptr,                \
      int64_t *in_indices_len, int64_t *out_indices_len, int64_t *in_indptr_len,                 \
      int64_t *out_indptr_len, void *cpu_rng, void *gpu_rng
#define COLUMNS(side)                                                                          \
  Columns{side##_shapes,  side##_ndims,  side##_data,        side##_types,                     \
          side##_versions, side##_devices, side##_ids,       side##_stypes,                    \
          side##_indices, side##_indptr, side##_indices_len, side##_indptr_len}
#define COMPUTE_PROLOGUE                                                                    \
  FrameLoan frame;                                                                           \
  Tensors in(frame->inputs, num_in), out(frame->outputs, num_out);                            \
  in.fill(COLUMNS(in));                                                                     \
  out.fill(COLUMNS(out));                                                                   \
  const ext::OpResource resource(cpu_malloc, cpu_context, gpu_malloc, gpu_context, stream,  \
                                 sparse_malloc, sparse_context, cpu_rng, gpu_rng)

int _opCallFCompute(ext::fcomp_t kernel, Texts keys, Texts values, int num_attrs,
                    COMPUTE_PARAMETERS) {
  COMPUTE_PROLOGUE;
  return kernel(frame.attrs(keys, values, num_attrs), in.get(), out.get(), resource);
}

int _opCallFStatefulCompute(int is_forward, void *state, COMPUTE_PARAMETERS) {
  COMPUTE_PROLOGUE;
  ext::CustomStatefulOp *op = static_cast<ext::CustomStatefulOp *>(state);
  return is_forward ? op->Forward(in.get(), out.get(), resource)
                    : op->Backward(in.get(), out.get(), resource);
}
