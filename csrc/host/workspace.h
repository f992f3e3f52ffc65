// The memory that a running kernel may ask the host for.
#ifndef MXSHIM_HOST_WORKSPACE_H_
#define MXSHIM_HOST_WORKSPACE_H_

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "host/internal.h"

namespace mxshim {

// Each request gets its own block, and all are freed when the call ends. Kernels never check for
// NULL, so a refusal unwinds the kernel instead.
class Workspace {
 public:
  Workspace(MXShimRun &run, size_t alignment)
      : run(run), alignment_(std::max<size_t>(alignment, 16)) {}
  Workspace(const Workspace &) = delete;
  ~Workspace() {
    for (Block *block = blocks_.load(), *next; block; block = next) {
      next = block->next;
      std::free(block);
    }
  }

  static void *alloc_cpu(void *context, int size) {
    auto &self = *static_cast<Workspace *>(context);
    void *memory;
    if (self.ask_caller(MXSHIM_ALLOC_CPU, &size, &memory)) return memory;
    if (posix_memalign(&memory, self.alignment_, self.alignment_ + size)) {
      self.refuse(MXSHIM_NO_WORKSPACE, size);
    }
    auto *block = static_cast<Block *>(memory);
    block->next = self.blocks_.exchange(block);  // A kernel's own threads may ask at once.
    return static_cast<char *>(memory) + self.alignment_;
  }
  static void *alloc_gpu(void *context, int size) {
    auto &self = *static_cast<Workspace *>(context);
    void *memory;
    if (self.ask_caller(MXSHIM_ALLOC_GPU, &size, &memory)) return memory;
    self.refuse(MXSHIM_NOT_OFFERED, size, "alloc_gpu");
  }
  static void alloc_sparse(void *context, int output, int indices_length, int indptr_length,
                           void **data, int64_t **indices, int64_t **indptr) {
    auto &self = *static_cast<Workspace *>(context);
    const int numbers[] = {output, indices_length, indptr_length};
    void *parts[3];
    if (!self.ask_caller(MXSHIM_ALLOC_SPARSE, numbers, parts)) {
      self.refuse(MXSHIM_NOT_OFFERED, output, "alloc_sparse");
    }
    *data = parts[0];
    *indices = static_cast<int64_t *>(parts[1]);
    if (indptr_length) *indptr = static_cast<int64_t *>(parts[2]);
  }

  // If a call failed after a refusal, the refusal is the cause.
  int explain(int status) const {
    if (!status || !refusal_) return status;
    mxshim_fail(refusal_, service_);
    mxshim_fault_to_amend()->got = argument_;
    return refusal_;
  }

  MXShimRun &run;

 private:
  struct Block {
    Block *next;
  };

  bool ask_caller(int service, const int *numbers, void **pointers) {
    if (service != MXSHIM_ALLOC_SPARSE && numbers[0] < 0) {
      refuse(MXSHIM_NEGATIVE_WORKSPACE, numbers[0]);
    }
    if (!run.allocate) return false;
    const int status = run.allocate(&run, service, numbers, pointers);
    if (status && status != MXSHIM_NOT_OFFERED) refuse(status, numbers[0]);
    return !status;
  }

  [[noreturn]] void refuse(int status, int argument, const char *service = nullptr) {
    refusal_ = status, argument_ = argument, service_ = service;
    throw std::bad_alloc();
  }

  const size_t alignment_;
  std::atomic<Block *> blocks_{nullptr};
  int refusal_ = MXSHIM_OK, argument_ = 0;
  const char *service_ = nullptr;
};

}  // namespace mxshim
#endif
