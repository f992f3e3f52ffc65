// Two ordinary MXNet operators. Nothing here knows about mxshim, and MXNet loads the same library.
#include <cmath>

#include "mxnet/lib_api.h"

using namespace mxnet::ext;
using Attrs = std::unordered_map<std::string, std::string>;
using Shapes = std::vector<std::vector<unsigned>>;
using Tensors = std::vector<MXTensor>;

static double number(const Attrs &attrs, const char *name, double fallback) {
  const auto found = attrs.find(name);
  return found == attrs.end() ? fallback : std::stod(found->second);
}

template <int kInputs>
static MXReturnValue arity(const Attrs &, int *num_inputs, int *num_outputs) {
  *num_inputs = kInputs;
  *num_outputs = 1;
  return MX_SUCCESS;
}

static MXReturnValue all_float32(const Attrs &, std::vector<int> *in, std::vector<int> *out) {
  in->assign(in->size(), kFloat32);
  out->at(0) = kFloat32;
  return MX_SUCCESS;
}

// rms_norm(x, weight, eps=1e-6) = weight * x / sqrt(mean(x^2) + eps), along the last axis.

static MXReturnValue rms_norm_shape(const Attrs &, Shapes *in, Shapes *out) {
  if (in->at(0).empty()) {
    MX_ERROR_MSG << "x needs at least one axis";
    return MX_FAIL;
  }
  in->at(1) = {in->at(0).back()};
  out->at(0) = in->at(0);
  return MX_SUCCESS;
}

static double inverse_rms(const float *row, int64_t width, double eps) {
  double sum = 0;
  for (int64_t i = 0; i < width; i++) sum += double{row[i]} * row[i];
  return 1 / std::sqrt(sum / width + eps);
}

static MXReturnValue rms_norm(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &) {
  const float *x = in->at(0).data<float>(), *weight = in->at(1).data<float>();
  float *y = out->at(0).data<float>();
  const int64_t size = in->at(0).size(), width = in->at(1).size();
  const double eps = number(attrs, "eps", 1e-6);
  for (int64_t row = 0; row < size; row += width) {
    const float scale = inverse_rms(x + row, width, eps);
    for (int64_t i = 0; i < width; i++) y[row + i] = weight[i] * x[row + i] * scale;
  }
  return MX_SUCCESS;
}

// A backward kernel gets the output gradients, then the inputs, then the outputs.
static MXReturnValue rms_norm_backward(const Attrs &attrs, Tensors *in, Tensors *out,
                                       const OpResource &) {
  const float *dy = in->at(0).data<float>();
  const float *x = in->at(1).data<float>(), *weight = in->at(2).data<float>();
  float *dx = out->at(0).data<float>(), *dweight = out->at(1).data<float>();
  const int64_t size = in->at(1).size(), width = in->at(2).size();
  const double eps = number(attrs, "eps", 1e-6);
  std::fill_n(dweight, width, 0.0f);
  for (int64_t row = 0; row < size; row += width) {
    const double scale = inverse_rms(x + row, width, eps);
    double along_x = 0;
    for (int64_t i = 0; i < width; i++) along_x += double{dy[row + i]} * weight[i] * x[row + i];
    along_x *= scale * scale / width;
    for (int64_t i = 0; i < width; i++) {
      dx[row + i] = scale * (dy[row + i] * weight[i] - x[row + i] * along_x);
      dweight[i] += scale * dy[row + i] * x[row + i];
    }
  }
  return MX_SUCCESS;
}

REGISTER_OP(rms_norm)
    .setParseAttrs(arity<2>)
    .setInferType(all_float32)
    .setInferShape(rms_norm_shape)
    .setForward(rms_norm, "cpu")
    .setBackward(rms_norm_backward, "cpu");

// moving_average(x, decay=0.9): the exponential moving average of every x that the state has seen.

class MovingAverage : public CustomStatefulOp {
 public:
  explicit MovingAverage(float decay) : decay_(decay) {}

  MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &) override {
    const float *x = in->at(0).data<float>();
    const size_t size = in->at(0).size();
    if (average_.size() != size) average_.assign(x, x + size);
    for (size_t i = 0; i < size; i++) average_[i] += (1 - decay_) * (x[i] - average_[i]);
    std::copy(average_.begin(), average_.end(), out->at(0).data<float>());
    return MX_SUCCESS;
  }

 private:
  const float decay_;
  std::vector<float> average_;
};

static MXReturnValue same_shape(const Attrs &, Shapes *in, Shapes *out) {
  out->at(0) = in->at(0);
  return MX_SUCCESS;
}

static MXReturnValue create_moving_average(const Attrs &attrs, const MXContext &, const Shapes &,
                                           const std::vector<int>, CustomStatefulOp **state) {
  *state = CustomStatefulOp::create<MovingAverage>(number(attrs, "decay", 0.9));
  return MX_SUCCESS;
}

REGISTER_OP(moving_average)
    .setParseAttrs(arity<1>)
    .setInferType(all_float32)
    .setInferShape(same_shape)
    .setCreateOpState(create_moving_average, "cpu");

MXReturnValue initialize(int version) { return version >= 10900 ? MX_SUCCESS : MX_FAIL; }
