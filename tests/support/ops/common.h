// What the test libraries share. They compile against the SDK of ABI 7 and of ABI 11 alike.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "lib_api.h"

#if MX_LIBRARY_VERSION > 7
using namespace mxnet::ext;
#define SAY MX_ERROR_MSG
#define CREATOR(name)                                                                  \
  static MXReturnValue name(const Attrs &attrs, const MXContext &, const Shapes &shapes, \
                            const std::vector<int> types, CustomStatefulOp **state)
#else
#define SAY std::ostringstream()
#define CREATOR(name) static MXReturnValue name(const Attrs &attrs, CustomStatefulOp **state)
#endif

using Attrs = std::unordered_map<std::string, std::string>;
using Shapes = std::vector<std::vector<unsigned>>;
using Tensors = std::vector<MXTensor>;
using Codes = std::vector<int>;

#define KERNEL(name) \
  static MXReturnValue name(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &res)

inline double number(const Attrs &attrs, const char *name, double fallback) {
  return attrs.count(name) ? std::stod(attrs.at(name)) : fallback;
}

// The attributes `inputs` and `outputs` override the defaults.
template <int kInputs, int kOutputs>
MXReturnValue arity(const Attrs &attrs, int *inputs, int *outputs) {
  *inputs = number(attrs, "inputs", kInputs);
  *outputs = number(attrs, "outputs", kOutputs);
  return MX_SUCCESS;
}

template <class T>
MXReturnValue like_first(const Attrs &, std::vector<T> *in, std::vector<T> *out) {
  const T first = in->at(0);
  in->assign(in->size(), first);
  out->assign(out->size(), first);
  return MX_SUCCESS;
}

inline MXReturnValue all_float32(const Attrs &, Codes *in, Codes *out) {
  in->assign(in->size(), kFloat32);
  out->assign(out->size(), kFloat32);
  return MX_SUCCESS;
}

template <int kCode>
MXReturnValue gives(const Attrs &, Codes *, Codes *out) {
  out->assign(out->size(), kCode);
  return MX_SUCCESS;
}

// One axis, as long as the attribute `size` or else kSize.
template <int kSize>
MXReturnValue vector_of(const Attrs &attrs, Shapes *, Shapes *out) {
  out->assign(out->size(), {unsigned(number(attrs, "size", kSize))});
  return MX_SUCCESS;
}

#define OP(name, inputs, outputs, type, shape) \
  REGISTER_OP(name).setParseAttrs(arity<inputs, outputs>).setInferType(type).setInferShape(shape)
#define FLOAT_OP(name, inputs, outputs) OP(name, inputs, outputs, all_float32, like_first)
#define EACH(i, tensor) for (int64_t i = 0, size_ = (tensor).size(); i < size_; i++)

inline float *floats(Tensors *tensors, int index) { return tensors->at(index).data<float>(); }

// Lets a test hold a call open: says so on the pipe `entered`, then waits for a byte on `resume`.
inline void pause_if_asked(const Attrs &attrs) {
  char byte = 0;
  if (attrs.count("entered") && write(number(attrs, "entered", -1), &byte, 1) != 1) abort();
  if (attrs.count("resume") && read(number(attrs, "resume", -1), &byte, 1) != 1) abort();
  if (attrs.count("sleep")) usleep(number(attrs, "sleep", 0) * 1e6);
}
