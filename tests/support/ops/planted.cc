// Operators for `mxshim check`: some with a planted fault, and sound ones that are easy to mistake.
#include <sys/mman.h>

#include <cmath>
#include <csignal>

#include "common.h"

// The attribute `fault` names the fault, and `at` the phase that it happens in.
static bool planted(const Attrs &attrs, const char *fault, const std::string &here) {
  const std::string at = attrs.count("at") ? attrs.at("at") : "forward";
  return at == here && attrs.count("fault") && attrs.at("fault") == fault;
}

static void *volatile kept;

static void misbehave(const Attrs &attrs, const std::string &here) {
  if (planted(attrs, "segfault", here)) *static_cast<volatile int *>(kept = nullptr) = 1;
  if (planted(attrs, "exit", here)) _exit(0);
  if (planted(attrs, "abort", here)) dprintf(2, "last words\n"), abort();
  if (planted(attrs, "abort_at_exit", here)) static const int once = atexit(abort);
  while (planted(attrs, "hang", here)) pause();
  if (planted(attrs, "leak", here)) kept = malloc(8);
  if (planted(attrs, "leak_pages", here)) {
    kept = mmap(nullptr, 16384, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::memset(kept, 1, 16384);
  }
  static std::vector<double> history;
  if (planted(attrs, "hoard", here)) history.insert(history.end(), 4, 1);
  if (planted(attrs, "cache", here) && history.size() < 1200) history.insert(history.end(), 4, 1);
}

// Output 0 is twice input 0, which makes it its own backward.
static MXReturnValue twice(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &res,
                           const std::string &here) {
  const auto is = [&](const char *fault) { return planted(attrs, fault, here); };
  misbehave(attrs, here);
  const int64_t size = out->at(0).size();
  float *x = floats(in, 0), *y = floats(out, 0);
  const float old = is("scale_old") ? y[0] : 0;
  float *scratch = static_cast<float *>(res.alloc_cpu(4 * size));
  const bool stale = is("stale_workspace"), skips = is("skip_last"), adds = is("add");
  for (int64_t i = 0; i < size; i++) scratch[i] = x[i] + (stale ? scratch[i] : 0);
  for (int64_t i = 0; i < size - skips; i++) y[i] = 2 * scratch[i] + (adds ? y[i] : 0);
  if (is("scale_old")) y[0] += 0 * old;
  if (is("wrong_last")) y[size - 1] += 1;
  if (is("nan")) y[0] = NAN;
  if (is("mutate")) x[size / 2] += 1;
  static int calls;
  if (is("count")) y[0] += ++calls;
  if (is("heap")) y[0] += *static_cast<unsigned char *>(kept = malloc(4096)), free(kept);

  // The element `offset` of `buffer`, counted from the end unless it is negative.
  const std::string buffer = attrs.count("buffer") ? attrs.at("buffer") : "output";
  float *base = buffer == "input" ? x : buffer == "output" ? y : scratch;
  const int64_t offset = number(attrs, "offset", 0);
  volatile float *beyond = base + offset + (offset < 0 ? 0 : size);
  if (is("write")) *beyond = 0;
  if (is("read")) (void)*beyond;
  if (is("use")) y[0] += *beyond;

  // As an aligned load would, on any processor.
  const bool unaligned = reinterpret_cast<uintptr_t>(base) % int(number(attrs, "alignment", 1));
  if (unaligned && is("round_down")) y[0] += 1;
  if (unaligned && attrs.count("traps")) raise(SIGSEGV);
  if (is("fail")) SAY << "planted failure";
  return is("fail") ? MX_FAIL : MX_SUCCESS;
}
KERNEL(forward) { return twice(attrs, in, out, res, "forward"); }
KERNEL(backward) { return twice(attrs, in, out, res, "backward"); }

static MXReturnValue shape(const Attrs &attrs, Shapes *in, Shapes *out) {
  misbehave(attrs, "inference");
  return like_first(attrs, in, out);
}
OP(stateless, 1, 1, all_float32, shape).setForward(forward, "cpu").setBackward(backward, "cpu");

class Stateful : public CustomStatefulOp {
 public:
  explicit Stateful(const Attrs &attrs) : attrs_(attrs) { misbehave(attrs_, "state creation"); }
  ~Stateful() { misbehave(attrs_, "destructor"); }
  MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &res) override {
    const bool late = calls_++ && attrs_.count("at") && attrs_.at("at") == "second forward";
    return twice(attrs_, in, out, res, late ? "second forward" : "forward");
  }
  MXReturnValue Backward(Tensors *in, Tensors *out, const OpResource &res) override {
    return twice(attrs_, in, out, res, "backward");
  }

 private:
  const Attrs attrs_;
  int calls_ = 0;
};
CREATOR(create) {
  *state = new Stateful(attrs);
#if MX_LIBRARY_VERSION > 7
  (*state)->ignore_warn = true;
#endif
  return MX_SUCCESS;
}
FLOAT_OP(stateful, 1, 1).setCreateOpState(create, "cpu");

// The rest are sound in every dtype, unless `error` scales their gradients.

static double get(MXTensor &tensor, int64_t i) {
  switch (tensor.dtype) {
    case kFloat16: return tensor.data<_Float16>()[i];
    case kFloat32: return tensor.data<float>()[i];
    case kFloat64: return tensor.data<double>()[i];
    default: return tensor.data<int32_t>()[i];
  }
}
static void put(MXTensor &tensor, int64_t i, double value) {
  switch (tensor.dtype) {
    case kFloat16: tensor.data<_Float16>()[i] = value; break;
    case kFloat32: tensor.data<float>()[i] = value; break;
    case kFloat64: tensor.data<double>()[i] = value; break;
    default: tensor.data<int32_t>()[i] = value;
  }
}

// The function that `f` names, and its derivative.
static std::pair<double, double> curve(const std::string &f, double x) {
  if (f == "relu") return {std::max(x, 0.0), x > 0};
  if (f == "abs") return {std::abs(x), x < 0 ? -1 : 1};
  if (f == "clip") return {std::min(std::max(x, -0.05), 0.05), std::abs(x) < 0.05};
  if (f == "floor") return {std::floor(4 * x), 0};
  if (f == "cube") return {x * x * x, 3 * x * x};
  if (f == "log") return {std::log(x), 1 / x};
  if (f == "inverse") return {1 / x, -1 / (x * x)};
  if (f == "ripple") return {std::sin(300 * x), 300 * std::cos(300 * x)};
  if (f == "cancel") return {(float(x) + 1000.0f) - 1000.0f, 1};
  return {std::tanh(4 * x), 4 / std::pow(std::cosh(4 * x), 2)};
}
KERNEL(map) {
  const std::string &f = attrs.at("f");
  EACH(i, out->at(0)) put(out->at(0), i, curve(f, get(in->at(0), i)).first);
  return MX_SUCCESS;
}
KERNEL(map_backward) {
  const std::string &f = attrs.at("f");
  const double scale = 1 + number(attrs, "error", 0);
  EACH(i, out->at(0)) {
    put(out->at(0), i, scale * get(in->at(0), i) * curve(f, get(in->at(1), i)).second);
  }
  return MX_SUCCESS;
}
OP(map, 1, 1, like_first, like_first).setForward(map, "cpu").setBackward(map_backward, "cpu");

// The largest element, and the sum with float32's rounding at every step.
static int64_t argmax(MXTensor &tensor) {
  int64_t best = 0;
  EACH(i, tensor) best = get(tensor, i) > get(tensor, best) ? i : best;
  return best;
}
KERNEL(max_sum) {
  float sum = 0;
  EACH(i, in->at(0)) sum += get(in->at(0), i);
  put(out->at(0), 0, get(in->at(0), argmax(in->at(0))));
  put(out->at(1), 0, sum);
  return MX_SUCCESS;
}
KERNEL(max_sum_backward) {
  const int64_t best = argmax(in->at(2));
  const double scale = 1 + number(attrs, "error", 0);
  EACH(i, out->at(0)) {
    put(out->at(0), i, scale * (get(in->at(1), 0) + (i == best) * get(in->at(0), 0)));
  }
  return MX_SUCCESS;
}
OP(max_sum, 1, 2, like_first, vector_of<1>)
    .setForward(max_sum, "cpu")
    .setBackward(max_sum_backward, "cpu");

KERNEL(dropout) {
  EACH(i, out->at(0)) floats(out, 0)[i] = res.get_cpu_rand_states()[0]() % 2 * 2 * floats(in, 0)[i];
  return MX_SUCCESS;
}
KERNEL(dropout_backward) {
  EACH(i, out->at(0)) floats(out, 0)[i] = floats(in, 2)[i] ? 2 * floats(in, 0)[i] : 0;
  return MX_SUCCESS;
}
FLOAT_OP(dropout, 1, 1).setForward(dropout, "cpu").setBackward(dropout_backward, "cpu");

// Looks input 0 up in the table that is input 1. The indices are floats, as is usual in MXNet.
KERNEL(take) {
  EACH(i, out->at(0)) floats(out, 0)[i] = floats(in, 1)[int(floats(in, 0)[i])];
  return MX_SUCCESS;
}
KERNEL(take_backward) {
  for (int k : {0, 1}) std::fill_n(floats(out, k), out->at(k).size(), 0);
  EACH(i, in->at(0)) floats(out, 1)[int(floats(in, 1)[i])] += floats(in, 0)[i];
  return MX_SUCCESS;
}
static MXReturnValue like_indices(const Attrs &, Shapes *in, Shapes *out) {
  out->at(0) = in->at(0);
  return MX_SUCCESS;
}
OP(take, 2, 1, all_float32, like_indices).setForward(take, "cpu").setBackward(take_backward, "cpu");

// Gives the version that `initialize` got, which differs between hosts. Under the one whose
// version is `only`, if that is given, the planted fault happens.
static int host_version;
KERNEL(host) {
  const bool here = number(attrs, "only", host_version) == host_version;
  if (here) misbehave(attrs, "forward");
  EACH(i, out->at(0)) floats(out, 0)[i] = host_version;
  return here && planted(attrs, "fail", "forward") ? MX_FAIL : MX_SUCCESS;
}
FLOAT_OP(host, 1, 1).setForward(host, "cpu");

MXReturnValue initialize(int version) {
  host_version = version;
  if (getenv("PLANTED_ABORTS")) abort();
  return MX_SUCCESS;
}
