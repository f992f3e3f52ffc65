// The operators that both mxshim and MXNet load, and the bare C loop that is their floor.
#include "arithmetic.h"
#include "binary_op.h"

static MXReturnValue add(const Attrs &, Tensors *in, Tensors *out, const OpResource &) {
  MXTensor &y = (*out)[0];
  add_any(y.dltensor.dtype.bits, (*in)[0].data_ptr, (*in)[1].data_ptr, y.data_ptr, y.size());
  return MX_SUCCESS;
}

static MXReturnValue add_backward(const Attrs &, Tensors *in, Tensors *out, const OpResource &) {
  for (int i : {0, 1}) std::copy_n(floats(in, 0), (*in)[0].size(), floats(out, i));
  return MX_SUCCESS;
}

static MXReturnValue axpby(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &) {
  axpby_floats(floats(in, 0), floats(in, 1), floats(out, 0), (*out)[0].size(),
               std::stof(attrs.at("alpha")), std::stof(attrs.at("beta")));
  return MX_SUCCESS;
}

static MXReturnValue weighted(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &) {
  float total = 0;
  for (const auto &each : attrs) total += std::stof(each.second);
  axpby_floats(floats(in, 0), floats(in, 1), floats(out, 0), (*out)[0].size(), total, 1);
  return MX_SUCCESS;
}

using Shapes = std::vector<std::vector<unsigned>>;

static MXReturnValue rms_norm_shape(const Attrs &, Shapes *in, Shapes *out) {
  in->at(1) = {in->at(0).back()};
  out->at(0) = in->at(0);
  return MX_SUCCESS;
}

static MXReturnValue rms_norm(const Attrs &, Tensors *in, Tensors *out, const OpResource &) {
  rms_norm_floats(floats(in, 0), floats(in, 1), floats(out, 0), (*out)[0].size(), (*in)[1].size());
  return MX_SUCCESS;
}

static MXReturnValue churn(const Attrs &, Tensors *in, Tensors *out, const OpResource &) {
  churn_floats(floats(in, 0), floats(in, 1), floats(out, 0), (*out)[0].size());
  return MX_SUCCESS;
}

static MXReturnValue many_to_one(const Attrs &attrs, int *inputs, int *outputs) {
  *inputs = attrs.count("count") ? std::stoi(attrs.at("count")) : 12;
  *outputs = 1;
  return MX_SUCCESS;
}

static MXReturnValue sum(const Attrs &, Tensors *in, Tensors *out, const OpResource &) {
  float *y = floats(out, 0);
  const int64_t size = (*out)[0].size();
  for (size_t i = 1; i < in->size(); i++) {
    add_as<float>(i > 1 ? y : floats(in, 0), floats(in, i), y, size);
  }
  return MX_SUCCESS;
}

static MXReturnValue one_to_one(const Attrs &, int *inputs, int *outputs) {
  *inputs = *outputs = 1;
  return MX_SUCCESS;
}

static MXReturnValue sparse_double(const Attrs &, Tensors *in, Tensors *out,
                                   const OpResource &res) {
  const MXSparse &x = *(*in)[0].data<MXSparse>();
  MXSparse &y = *(*out)[0].data<MXSparse>();
  const int indptr_length = (*in)[0].stype == kCSRStorage ? x.indptr_len : 0;
  res.alloc_sparse(&y, 0, x.indices_len, indptr_length);
  std::copy_n(x.indptr, indptr_length, y.indptr);
  std::copy_n(x.indices, x.indices_len, y.indices);
  add_as<float>(x.data, x.data, y.data, x.data_len);
  return MX_SUCCESS;
}

BINARY(my_add).setForward(add, "cpu").setBackward(add_backward, "cpu");
BINARY(my_axpby).setForward(axpby, "cpu");
BINARY(my_weighted).setForward(weighted, "cpu");
BINARY(my_rms_norm).setInferShape(rms_norm_shape).setForward(rms_norm, "cpu");
BINARY(my_churn).setForward(churn, "cpu");
BINARY(my_stateful_add).setCreateOpState(create<add>, "cpu");
BINARY(my_sum).setParseAttrs(many_to_one).setForward(sum, "cpu");
BINARY(my_double).setParseAttrs(one_to_one).setInferSType(like_first)
    .setForward(sparse_double, "cpu");

static const bool has_ballast = [] {
  static std::string names[BALLAST + 1];
  for (int i = 0; i < BALLAST; i++) {
    names[i] = "ballast_" + std::to_string(i);
    CustomOp &op = Registry<CustomOp>::get()->add(names[i].c_str());
    op.setParseAttrs(two_to_one).setInferType(like_first).setInferShape(like_first);
    op.setForward(add, "cpu");
  }
  return BALLAST > 0;
}();

// Calls the library's entry point `times` times, into an output that already exists. If `clears`,
// it zeroes that output before each call, as mxshim does.
extern "C" void bare_loop(long times, int num_attrs, bool clears, float *a, float *b, float *y,
                          int64_t size) {
  const char *keys[] = {"alpha", "beta"}, *values[] = {"2.0", "3.0"}, *cpu[] = {"cpu", "cpu"};
  const int64_t *shapes[] = {&size, &size};
  void *in[] = {a, b}, *out[] = {y};
  int ndims[] = {1, 1}, zeros[] = {0, 0};
  size_t versions[] = {0, 0};
  while (times--) {
    if (clears) std::fill_n(y, size, 0.0f);
    _opCallFCompute(num_attrs ? axpby : add, keys, values, num_attrs, shapes, ndims, in, zeros,
                    versions, cpu, zeros, 2, shapes, ndims, out, zeros, versions, cpu, zeros, 1,
                    nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, zeros, zeros,
                    nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                    nullptr, nullptr);
  }
}
