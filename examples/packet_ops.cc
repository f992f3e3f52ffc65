// An MXNet operator written with packets: one loop for float and double, and for any processor.
// `mxshim build packet_ops.cc -o libpacket_ops.so -- -march=native` makes the packets as wide as
// this machine allows.
#include <cmath>

#include "mxnet/lib_api.h"
#include "mxshim/packet.h"

using namespace mxnet::ext;
using Attrs = std::unordered_map<std::string, std::string>;
using Shapes = std::vector<std::vector<unsigned>>;
using Tensors = std::vector<MXTensor>;

// row_distance(a, b): the Euclidean distance along the last axis.

template <class T>
static T distance(const T *a, const T *b, int64_t size) {
  using Packet = mxshim::Packet<T>;
  Packet squares = Packet::Fill(0);
  int64_t i = 0;
  for (; i + Packet::size <= size; i += Packet::size) {
    const Packet gap = Packet::LoadUnAligned(a + i) - Packet::LoadUnAligned(b + i);
    squares = squares + gap * gap;
  }
  T total = squares.Sum();
  for (; i < size; i++) total += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(total);
}

template <class T>
static void each_row(MXTensor &a, MXTensor &b, MXTensor &out) {
  const int64_t width = a.shape.back();
  for (int64_t row = 0; row < out.size(); row++) {
    out.data<T>()[row] = distance(a.data<T>() + row * width, b.data<T>() + row * width, width);
  }
}

static MXReturnValue forward(const Attrs &, Tensors *in, Tensors *out, const OpResource &) {
  const auto run = out->at(0).dtype == kFloat64 ? each_row<double> : each_row<float>;
  run(in->at(0), in->at(1), out->at(0));
  return MX_SUCCESS;
}

REGISTER_OP(row_distance)
    .setParseAttrs([](const Attrs &, int *num_inputs, int *num_outputs) {
      *num_inputs = 2;
      *num_outputs = 1;
      return MX_SUCCESS;
    })
    .setInferType([](const Attrs &, std::vector<int> *in, std::vector<int> *out) {
      out->at(0) = in->at(0) = in->at(1) = in->at(0) == kFloat64 ? kFloat64 : kFloat32;
      return MX_SUCCESS;
    })
    .setInferShape([](const Attrs &, Shapes *in, Shapes *out) {
      if (in->at(0).empty()) {
        MX_ERROR_MSG << "the inputs need at least one axis";
        return MX_FAIL;
      }
      out->at(0) = in->at(1) = in->at(0);
      out->at(0).pop_back();
      return MX_SUCCESS;
    })
    .setForward(forward, "cpu");

MXReturnValue initialize(int) { return MX_SUCCESS; }
