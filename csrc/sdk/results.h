// The arrays that inference hands to the host, which returns each one through _opCallFree.
//
// Two inputs and one output take seven arrays, and malloc would be half of their cost. So small
// arrays are lent from static cells, which any thread may return at any time.
#pragma once

#include <atomic>
#include <new>

#include "inference.h"

namespace mxshim_sdk {
namespace {

constexpr size_t kCells = 32, kCellBytes = 128;
alignas(16) char cells[kCells][kCellBytes];
std::atomic<bool> cell_is_lent[kCells], cells_are_locked;

MXSHIM_INLINE void free_result(void *array) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(array) - reinterpret_cast<uintptr_t>(cells);
  if (offset >= sizeof cells) return free(array);
  cell_is_lent[offset / kCellBytes].store(false, std::memory_order_release);
}

MXSHIM_COLD void free_shapes(unsigned ***dims, int **ndims, size_t count) {
  for (size_t i = 0; i < count; i++) free_result((*dims)[i]);
  free_result(*dims);
  free_result(*ndims);
  *dims = nullptr;
  *ndims = nullptr;
}

// Makes the arrays of one call. A thread that finds the cells locked uses malloc and never waits.
class Results {
 public:
  Results() : locked_(!cells_are_locked.exchange(true, std::memory_order_acquire)) {}

  ~Results() {
    if (locked_) cells_are_locked.store(false, std::memory_order_release);
  }

  template <class T>
  MXSHIM_INLINE T *copy(const std::vector<T> &items) {
    T *array = allocate<T>(items.size());
    copy_few(array, items.data(), items.size());
    return array;
  }

  // Hands over `count` shapes, or throws and leaves nothing to free.
  MXSHIM_INLINE void add(std::vector<Shape> &shapes, size_t count, unsigned ***dims, int **ndims) {
    if (MXSHIM_RARELY(shapes.size() < count)) shapes.resize(count);
    size_t done = 0;
    *dims = nullptr;
    *ndims = allocate<int>(count);
    try {
      for (*dims = allocate<unsigned *>(count); done < count; done++) {
        (*dims)[done] = copy(shapes[done]);
        (*ndims)[done] = shapes[done].size();
      }
    } catch (...) {
      free_shapes(dims, ndims, done);
      throw;
    }
  }

 private:
  template <class T>
  MXSHIM_INLINE T *allocate(size_t count) {
    const size_t cell = next_++, bytes = count * sizeof(T);
    if (MXSHIM_RARELY(!locked_ || cell >= kCells || bytes > kCellBytes ||
                      cell_is_lent[cell].load(std::memory_order_acquire))) {
      if (void *array = malloc(bytes ? bytes : 1)) return static_cast<T *>(array);
      throw std::bad_alloc();
    }
    cell_is_lent[cell].store(true, std::memory_order_relaxed);
    return reinterpret_cast<T *>(cells[cell]);
  }

  const bool locked_;
  size_t next_ = 0;
};

}  // namespace
}  // namespace mxshim_sdk
