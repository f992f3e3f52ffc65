// One call's use of the vectors that a thread keeps for inference.
#pragma once

#include "common.h"

namespace mxshim_sdk {
namespace {

using Shape = std::vector<unsigned>;

// Data types, storage types or input indices. A code of -1 has not been inferred.
class Codes {
 public:
  MXSHIM_INLINE Codes(std::vector<int> &kept, const int *given, size_t count) : codes_(kept) {
    if (MXSHIM_RARELY(kept.size() != count)) kept.resize(count);
    static const int kUnknown = -1;
    for (size_t i = 0; i < count; i++) copy_few(&kept[i], given ? given + i : &kUnknown, 1);
  }

  MXSHIM_INLINE ~Codes() {
    if (MXSHIM_RARELY(codes_.capacity() > kMostItems)) release(codes_);
  }

  std::vector<int> *get() { return &codes_; }

  MXSHIM_INLINE void copy_to(int *host, size_t count) {
    if (MXSHIM_RARELY(codes_.size() < count)) codes_.resize(count, -1);
    copy_few(host, codes_.data(), count);
  }

 private:
  std::vector<int> &codes_;
};

class Shapes {
 public:
  MXSHIM_INLINE Shapes(std::vector<Shape> &kept, size_t count) : Shapes(kept) {
    if (MXSHIM_RARELY(kept.size() != count)) kept.resize(count);
    for (Shape &shape : kept) shape.clear();
  }

  MXSHIM_INLINE Shapes(std::vector<Shape> &kept, unsigned **dims, const int *ndims, size_t count)
      : Shapes(kept) {
    if (MXSHIM_RARELY(kept.size() != count)) kept.resize(count);
    for (Shape &shape : kept) copy_dims(shape, *dims++, *ndims++);
  }

  MXSHIM_INLINE ~Shapes() {
    bool oversized = shapes_.capacity() > kMostItems;
    for (const Shape &shape : shapes_) oversized |= shape.capacity() > kMostDims;
    if (MXSHIM_RARELY(oversized)) release(shapes_);
  }

  std::vector<Shape> *get() { return &shapes_; }

 private:
  // The other constructors delegate here, so that the destructor runs even if they throw.
  explicit Shapes(std::vector<Shape> &kept) : shapes_(kept) {}

  std::vector<Shape> &shapes_;
};

}  // namespace
}  // namespace mxshim_sdk
