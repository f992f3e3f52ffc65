// Well-behaved operators, and probes that report what the host gave them.
#include "common.h"

// Writes with +=, as real libraries do, and so needs zeroed outputs.
KERNEL(add) {
  EACH(i, out->at(0)) floats(out, 0)[i] += floats(in, 0)[i] + floats(in, 1)[i];
  return MX_SUCCESS;
}
FLOAT_OP(add, 2, 1).setForward(add, "cpu");

#ifndef EXTRA_FACTOR
#define EXTRA_FACTOR 1
#endif
inline float &extra_factor() {  // a static that the loader would merge across libraries
  static float factor = EXTRA_FACTOR;
  return factor;
}
KERNEL(scale) {
  const float factor = std::stof(attrs.at("factor")) * extra_factor();
  EACH(i, out->at(0)) floats(out, 0)[i] = factor * floats(in, 0)[i];
  return MX_SUCCESS;
}
FLOAT_OP(scale, 1, 1).setForward(scale, "cpu").setBackward(scale, "cpu");

// (a * b, a / b). Its backward reads every tensor that it is given.
KERNEL(mul_div) {
  EACH(i, out->at(0)) {
    floats(out, 0)[i] = floats(in, 0)[i] * floats(in, 1)[i];
    floats(out, 1)[i] = floats(in, 0)[i] / floats(in, 1)[i];
  }
  return MX_SUCCESS;
}
KERNEL(mul_div_backward) {
  EACH(i, out->at(0)) {
    const float dp = floats(in, 0)[i], dq = floats(in, 1)[i], a = floats(in, 2)[i];
    const float b = floats(in, 3)[i], p = floats(in, 4)[i], q = floats(in, 5)[i];
    floats(out, 0)[i] = dp * p / a + dq / b;
    floats(out, 1)[i] = dp * a - dq * q / b;
  }
  return MX_SUCCESS;
}
FLOAT_OP(mul_div, 2, 2).setForward(mul_div, "cpu").setBackward(mul_div_backward, "cpu");

// Any dtype, and any arity: output i is input i, modulo the number of inputs.
KERNEL(copy) {
  for (size_t i = 0; i < out->size(); i++) {
    MXTensor &from = in->at(i % in->size());
    std::memcpy(out->at(i).data_ptr, from.data_ptr, from.size() * from.dltensor.dtype.bits / 8);
  }
  return MX_SUCCESS;
}
OP(same, 1, 1, like_first, like_first).setForward(copy, "cpu").setBackward(copy, "cpu");
OP(path, 1, 1, like_first, like_first).setForward(copy, "cpu");  // the name of a Library attribute

KERNEL(nothing) { return MX_SUCCESS; }
FLOAT_OP(nothing, 1, 1).setForward(nothing, "cpu");
FLOAT_OP(gpu_only, 1, 1).setForward(nothing, "gpu");

// Adds input 1 to input 0 in place, back to front, and gives the old input 0.
KERNEL(add_in_place) {
  for (int64_t i = in->at(0).size(); i--;) {
    for (size_t k = 0; k < out->size(); k++) floats(out, k)[i] = floats(in, 0)[i];
    floats(in, 0)[i] += floats(in, 1)[i];
  }
  return MX_SUCCESS;
}
static MXReturnValue mutates(const Attrs &attrs, Codes *indices) {
  indices->push_back(number(attrs, "index", 0));
  if (attrs.count("also")) indices->push_back(number(attrs, "also", 0));
  return MX_SUCCESS;
}
FLOAT_OP(add_in_place, 2, 1)
    .setMutateInputs(mutates)
    .setForward(add_in_place, "cpu")
    .setBackward(copy, "cpu");

// MXNet refuses an operator without inputs unless it infers storage.
static const inferSType_t dense = gives<kDefaultStorage>;

// The bytes of the attribute that `which` names, or else of `value`.
static const std::string &echoed(const Attrs &attrs) {
  return attrs.at(attrs.count("which") ? attrs.at("which") : "value");
}
static MXReturnValue echo_shape(const Attrs &attrs, Shapes *, Shapes *out) {
  out->at(0) = {unsigned(echoed(attrs).size())};
  return MX_SUCCESS;
}
KERNEL(echo) {
  echoed(attrs).copy(out->at(0).data<char>(), out->at(0).size());
  return MX_SUCCESS;
}
OP(echo, 0, 1, gives<kUint8>, echo_shape).setInferSType(dense).setForward(echo, "cpu");

// The input's address and version, the output's address and version, a workspace's address, and
// how many times inference has run.
static std::atomic<int> inferences;
static MXReturnValue probe_shape(const Attrs &attrs, Shapes *in, Shapes *out) {
  inferences++;
  return vector_of<6>(attrs, in, out);
}
KERNEL(probe) {
  int64_t *facts = out->at(0).data<int64_t>();
  for (MXTensor *tensor : {&in->at(0), &out->at(0)}) {
    *facts++ = reinterpret_cast<int64_t>(tensor->data_ptr);
    *facts++ = tensor->verID;
  }
  *facts++ = reinterpret_cast<int64_t>(res.alloc_cpu(1));
  *facts = inferences;
  return MX_SUCCESS;
}
OP(probe, 1, 1, gives<kInt64>, probe_shape).setForward(probe, "cpu");

// Reverses its input through a workspace, after filling a second one of `bytes`.
KERNEL(reverse) {
  const int size = in->at(0).size(), bytes = number(attrs, "bytes", 4 * size);
  float *first = static_cast<float *>(res.alloc_cpu(4 * size));
  std::copy_n(floats(in, 0), size, first);
  void *second = res.alloc_cpu(bytes);
  std::memset(second, 0xff, bytes);
  EACH(i, out->at(0)) floats(out, 0)[i] = first[size - 1 - i];
  return MX_SUCCESS;
}
FLOAT_OP(reverse, 1, 1).setForward(reverse, "cpu");

// Element i is the next draw of RNG state i, modulo the number of states.
KERNEL(draw) {
  EACH(i, out->at(0)) {
    out->at(0).data<int64_t>()[i] = res.get_cpu_rand_states()[i % MX_NUM_CPU_RANDOM_STATES]();
  }
  return MX_SUCCESS;
}
OP(draw, 0, 1, gives<kInt64>, vector_of<3>).setInferSType(dense).setForward(draw, "cpu");

// How many calls were inside it when this one came in, this one included.
KERNEL(occupancy) {
  static std::atomic<int> inside;
  out->at(0).data<int64_t>()[0] = ++inside;
  pause_if_asked(attrs);
  --inside;
  return MX_SUCCESS;
}
OP(occupancy, 0, 1, gives<kInt64>, vector_of<1>).setForward(occupancy, "cpu");

// Running totals from `start`. The gradient is scaled by the number of forward calls, so that it
// shows which state ran it.
static std::atomic<int> created, destroyed, elements_seen, version_seen;
class Accumulate : public CustomStatefulOp {
 public:
  explicit Accumulate(const Attrs &attrs) : attrs_(attrs) { ::created++; }
  ~Accumulate() {
    if (running_) abort();
    destroyed++;
    if (attrs_.count("tag")) dprintf(1, "destroyed %s\n", attrs_.at("tag").c_str());
  }
  MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &) override {
    if (running_.exchange(true)) abort();
    pause_if_asked(attrs_);
    totals_.resize(in->at(0).size(), number(attrs_, "start", 0));
    EACH(i, out->at(0)) floats(out, 0)[i] = totals_[i] += floats(in, 0)[i];
    calls_++;
    running_ = false;
    return attrs_.count("fail") ? MX_FAIL : MX_SUCCESS;
  }
  MXReturnValue Backward(Tensors *in, Tensors *out, const OpResource &res) override {
    if (attrs_.count("forward_only")) return CustomStatefulOp::Backward(in, out, res);
    EACH(i, out->at(0)) floats(out, 0)[i] = calls_ * floats(in, 0)[i];
    return MX_SUCCESS;
  }

 private:
  const Attrs attrs_;
  std::vector<float> totals_;
  std::atomic<bool> running_{false};
  int calls_ = 0;
};
CREATOR(create_accumulate) {
#if MX_LIBRARY_VERSION > 7
  elements_seen = types.at(0) == kFloat32;
  for (unsigned size : shapes.at(0)) elements_seen = elements_seen * size;
#endif
  *state = new Accumulate(attrs);
#if MX_LIBRARY_VERSION > 7
  (*state)->ignore_warn = true;
#endif
  return MX_SUCCESS;
}
FLOAT_OP(accumulate, 1, 1).setCreateOpState(create_accumulate, "cpu");

KERNEL(counters) {
  int64_t *next = out->at(0).data<int64_t>();
  for (auto *counter : {&created, &destroyed, &elements_seen, &version_seen}) *next++ = *counter;
  return MX_SUCCESS;
}
OP(counters, 0, 1, gives<kInt64>, vector_of<4>).setForward(counters, "cpu");

REGISTER_OP(fused).setIsSubgraphOp().setCreateOpState(create_accumulate, "cpu");
#if MX_LIBRARY_VERSION > 7
REGISTER_PASS(fold).setBody([](Graph *, const Attrs &) { return MX_SUCCESS; });
static MXReturnValue supports_nothing(const Graph *, Codes *, const Attrs &) { return MX_SUCCESS; }
#else
REGISTER_PASS(fold);
static const supportedOps_t supports_nothing = nullptr;
#endif
REGISTER_PARTITIONER(fuser).addStrategy("all", "fused").setSupportedOps(
    "all", supports_nothing);

MXReturnValue initialize(int version) {
  version_seen = version;
  if (getenv("SOUND_GREETS")) std::cout << "hello from the library\n";
  if (version >= 10700) return MX_SUCCESS;
  SAY << "too old";
  return MX_FAIL;
}
