// What the entry points' containers share: limits on what a thread keeps, and small helpers.
#pragma once

#include <mxnet/lib_api.h>

#define MXSHIM_INLINE inline __attribute__((always_inline))
#define MXSHIM_COLD __attribute__((noinline, cold))
#define MXSHIM_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace mxshim_sdk {
namespace {

namespace ext = mxnet::ext;
using Texts = const char *const *;

// A container that grows past one of these is freed when its call ends.
constexpr size_t kMostItems = 128;  // tensors on one side of a call, or attributes
constexpr size_t kMostDims = 32;
constexpr size_t kMostText = 8192;  // bytes in the keys and values of one map

template <class T>
MXSHIM_COLD void release(T &container) noexcept {
  T().swap(container);
}

// The empty asm stops the compiler from calling memcpy or vectorizing, which cost more than a few
// moves do.
template <class T>
MXSHIM_INLINE void copy_few(T *to, const T *from, size_t count) {
  for (size_t i = 0; i < count; i++) {
    to[i] = from[i];
    __asm__("");
  }
}

// A negative count of dimensions gives an empty shape, as it does in the SDK.
template <class T>
MXSHIM_INLINE void copy_dims(std::vector<T> &shape, const T *dims, int ndim) {
  const size_t size = ndim > 0 ? ndim : 0;
  if (MXSHIM_RARELY(shape.size() != size)) shape.resize(size);
  copy_few(shape.data(), dims, size);
}

// Most texts are a few bytes long, and for those a loop is faster than a call into libc.
MXSHIM_INLINE bool same_text(const std::string &kept, const char *text) {
  const size_t size = kept.size();
  const char *bytes = kept.data();
  if (MXSHIM_RARELY(size > 12)) return strlen(text) == size && !memcmp(bytes, text, size);
  size_t i = 0;
  for (; text[i]; i++) {
    if (text[i] != bytes[i]) return false;
  }
  return i == size;
}

}  // namespace
}  // namespace mxshim_sdk
