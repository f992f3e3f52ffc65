// Lists that last for one call. Short ones cost no allocation, and long ones take no stack.
#ifndef MXSHIM_HOST_SCRATCH_H_
#define MXSHIM_HOST_SCRATCH_H_

#include <algorithm>

#include "core/fault.h"

namespace mxshim {

// Its items start with no value. Throws std::bad_alloc.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t count) : items_(MXSHIM_RARELY(count > kShort) ? new T[count] : short_) {}
  Scratch(const Scratch &) = delete;
  ~Scratch() {
    if (MXSHIM_RARELY(items_ != short_)) delete[] items_;
  }
  operator T *() const { return items_; }

 private:
  static constexpr size_t kShort = 16;
  T short_[kShort];
  T *const items_;
};

// Shapes as inference and a state's creator take them, with `unsigned` dimensions.
struct NarrowShapes {
  template <class SpecAt>
  NarrowShapes(int count, SpecAt spec_at)
      : rows(count), ndims(count), dimensions_(count_dimensions(count, spec_at)) {
    unsigned *next = dimensions_;
    for (int i = 0; i < count; i++) {
      const MXShimSpec spec = spec_at(i);
      rows[i] = next;
      ndims[i] = spec.ndim;
      next = std::copy_n(spec.shape, spec.ndim, next);
    }
  }

  Scratch<unsigned *> rows;
  Scratch<int> ndims;

 private:
  template <class SpecAt>
  static size_t count_dimensions(int count, SpecAt spec_at) {
    size_t total = 0;
    for (int i = 0; i < count; i++) total += spec_at(i).ndim;
    return total;
  }

  Scratch<unsigned> dimensions_;
};

}  // namespace mxshim
#endif
