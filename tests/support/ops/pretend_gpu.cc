// "gpu" kernels that run on the host at once, and tell stand_in.py what they would launch.
#include "common.h"

extern "C" {
void (*on_launch)(void *stream, int device, void **uses, int count);
void (*on_state)(void *state, int device, int created);
// These stand in for the CUDA runtime's error functions.
static int last_error;
int cudaGetLastError() { return std::exchange(last_error, 0); }
const char *cudaGetErrorString(int) { return "pretended failure"; }
}

static MXReturnValue launch(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &res,
                            std::vector<void *> uses) {
  for (Tensors *side : {in, out}) {
    for (MXTensor &tensor : *side) {
      if (tensor.ctx.dev_type != "gpu" || tensor.ctx.dev_id != in->at(0).ctx.dev_id) return MX_FAIL;
      uses.push_back(tensor.data_ptr);
    }
  }
  on_launch(res.get_cuda_stream(), in->at(0).ctx.dev_id, uses.data(), uses.size());
  last_error = number(attrs, "error", 0);
  return attrs.count("fail") ? MX_FAIL : MX_SUCCESS;
}

// Doubles its input. It writes with +=, and uses a workspace if `bytes` asks for one.
KERNEL(twice) {
  void *workspace = attrs.count("bytes") ? res.alloc_gpu(number(attrs, "bytes", 0)) : nullptr;
  EACH(i, out->at(0)) floats(out, 0)[i] += 2 * floats(in, 0)[i];
  return launch(attrs, in, out, res, {workspace});
}
FLOAT_OP(twice, 1, 1).setForward(twice, "gpu").setBackward(twice, "gpu");

KERNEL(add_in_place) {
  EACH(i, in->at(0)) floats(in, 0)[i] += floats(in, 1)[i];
  return launch(attrs, in, out, res, {});
}
static MXReturnValue first(const Attrs &, Codes *indices) {
  indices->push_back(0);
  return MX_SUCCESS;
}
FLOAT_OP(add_in_place, 2, 0).setMutateInputs(first).setForward(add_in_place, "gpu");

// The address of the random states, and those of the input and the output.
KERNEL(probe) {
  void *facts[] = {res.get_gpu_rand_states(), in->at(0).data_ptr, out->at(0).data_ptr};
  std::memcpy(out->at(0).data_ptr, facts, sizeof facts);
  return launch(attrs, in, out, res, {});
}
OP(probe, 1, 1, gives<kInt64>, vector_of<3>).setForward(probe, "gpu");

// Its input, times the number of forward calls so far.
struct Count : CustomStatefulOp {
  Count(const Attrs &attrs, int device) : attrs(attrs), device(device) {
    if (device >= 0) on_state(this, device, true);
  }
  ~Count() {
    if (device >= 0) on_state(this, device, false);
  }
  MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &res) override {
    calls++;
    return Backward(in, out, res);
  }
  MXReturnValue Backward(Tensors *in, Tensors *out, const OpResource &res) override {
    EACH(i, out->at(0)) floats(out, 0)[i] = calls * floats(in, 0)[i];
    return device < 0 ? MX_SUCCESS : launch(attrs, in, out, res, {this});
  }
  const Attrs attrs;
  const int device;
  int calls = 0;
};
static MXReturnValue create(const Attrs &attrs, const MXContext &context, const Shapes &,
                            const std::vector<int>, CustomStatefulOp **state) {
  last_error = number(attrs, "creation_error", 0);
  if (attrs.count("refuse")) return MX_FAIL;
  *state = CustomStatefulOp::create<Count>(attrs, context.dev_type == "gpu" ? context.dev_id : -1);
  return MX_SUCCESS;
}
FLOAT_OP(count, 1, 1).setCreateOpState(create, "gpu").setCreateOpState(create, "cpu");

MXReturnValue initialize(int) { return MX_SUCCESS; }
