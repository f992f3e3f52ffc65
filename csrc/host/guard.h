// The one way into a library: take its lock, catch whatever it throws, collect its messages.
#ifndef MXSHIM_HOST_GUARD_H_
#define MXSHIM_HOST_GUARD_H_

#include <new>

#include "core/catch.h"
#include "host/internal.h"

namespace mxshim {

// Holds an owner's lock for a scope. A null owner needs none.
class Lock {
 public:
  explicit Lock(MXShimOwner *owner)
      : status(owner ? mxshim_owner_lock(owner, &pointer) : MXSHIM_OK), owner_(owner) {}
  Lock(const Lock &) = delete;
  // This may unwind: unlocking can destroy a Python state on a thread that Python is ending.
  ~Lock() noexcept(false) {
    if (owner_ && !status) mxshim_owner_unlock(owner_);
  }

  void *pointer = nullptr;
  const int status;

 private:
  MXShimOwner *const owner_;
};

inline MXShimOwner *lock_of(const MXShimOp &op, const MXShimOptions &options) {
  return options.thread_safe ? nullptr : op.library->lock;
}

// Names the phase of a fault that has none yet, and passes on the status.
inline int in_phase(const char *phase, int status) {
  if (MXSHIM_RARELY(status) && !mxshim_fault()->phase) mxshim_fault_to_amend()->phase = phase;
  return status;
}

inline int fail_on_count(const char *of_what, int count, int most) {
  mxshim_fail(MXSHIM_BAD_COUNT, of_what);
  mxshim_fault_to_amend()->got = count;
  mxshim_fault_to_amend()->wanted = most;
  return MXSHIM_BAD_COUNT;
}

// Records the fault with the messages from `first_message` on. For MXSHIM_THREW, call it while the
// exception is being handled.
MXSHIM_COLD int fail_in_library(const MXShimLibrary &library, int status,
                                int first_message) noexcept;

// Runs `body`, which returns nonzero for success. The caller holds any lock that is needed.
template <class Body>
int catching(const MXShimLibrary &library, Body &&body) {
  int first_message = -1;
  try {
    if (library.entries._msgSize) first_message = library.entries._msgSize();
    return body() ? MXSHIM_OK : fail_in_library(library, MXSHIM_FAILED, first_message);
  } catch (abi::__forced_unwind &) {
    throw;  // pthread_exit must reach the top of the thread.
  } catch (...) {
    return fail_in_library(library, MXSHIM_THREW, first_message);
  }
}

// Runs code of ours, which returns a status and may allocate, with a lock held.
template <class Body>
inline __attribute__((always_inline)) int locked(MXShimOwner *owner, Body &&body) {
  Lock lock(owner);
  try {
    return lock.status ? mxshim_fail(lock.status, nullptr) : body();
  } catch (const std::bad_alloc &) {
    return mxshim_fail(MXSHIM_NO_MEMORY, nullptr);
  }
}

}  // namespace mxshim
#endif
