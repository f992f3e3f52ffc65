// The same kernels, exported through tvm-ffi.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cstdlib>

#include "arithmetic.h"

using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

static float *floats(TensorView tensor) { return static_cast<float *>(tensor.data_ptr()); }

static void add(TensorView a, TensorView b, TensorView y) {
  add_any(y.dtype().bits, a.data_ptr(), b.data_ptr(), y.data_ptr(), y.numel());
}

static void add_backward(TensorView dy, TensorView da, TensorView db) {
  for (TensorView gradient : {da, db}) std::copy_n(floats(dy), dy.numel(), floats(gradient));
}

static void axpby(TensorView a, TensorView b, TensorView y, double alpha, double beta) {
  axpby_floats(floats(a), floats(b), floats(y), y.numel(), alpha, beta);
}

template <class... Weights>
static void weighted(TensorView a, TensorView b, TensorView y, Weights... weights) {
  axpby_floats(floats(a), floats(b), floats(y), y.numel(), (weights + ...), 1);
}

static void rms_norm(TensorView x, TensorView weight, TensorView y) {
  rms_norm_floats(floats(x), floats(weight), floats(y), y.numel(), weight.numel());
}

static void churn(TensorView a, TensorView b, TensorView y) {
  churn_floats(floats(a), floats(b), floats(y), y.numel());
}

// The last is the output.
template <class... Tensors>
static void sum(Tensors... tensors) {
  const TensorView all[] = {tensors...}, &y = all[sizeof...(tensors) - 1];
  for (size_t i = 1; i + 1 < sizeof...(tensors); i++) {
    add_as<float>(floats(i > 1 ? y : all[0]), floats(all[i]), floats(y), y.numel());
  }
}
#define FOUR(type) type, type, type, type
static const auto sum_of_12 = sum<FOUR(TensorView), FOUR(TensorView), FOUR(TensorView), TensorView>;
static const auto weighted_by_20 =
    weighted<FOUR(double), FOUR(double), FOUR(double), FOUR(double), FOUR(double)>;

struct Malloc {
  void AllocData(DLTensor *tensor) { tensor->data = std::malloc(tvm::ffi::GetDataSize(*tensor)); }
  void FreeData(DLTensor *tensor) { std::free(tensor->data); }
};

static Tensor add_new(TensorView a, TensorView b) {
  Tensor y = Tensor::FromNDAlloc(Malloc(), a.shape(), a.dtype(), a.device());
  add(a, b, y);
  return y;
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_backward, add_backward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(axpby, axpby);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_new, add_new);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(churn, churn);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(sum, *sum_of_12);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(weighted, *weighted_by_20);

static int64_t add_ints(int64_t a, int64_t b) { return a + b; }
static tvm::ffi::Any apply(tvm::ffi::Function function, int64_t value) { return function(value); }
static int64_t count_axes(TensorView a, TensorView b, TensorView c) {
  return a.ndim() + b.ndim() + c.ndim();
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_ints, add_ints);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply, apply);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(count_axes, count_axes);
