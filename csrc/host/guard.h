// The one way into a library: take its turn, catch whatever it throws, collect its messages.
#ifndef MXSHIM_HOST_GUARD_H_
#define MXSHIM_HOST_GUARD_H_

#include <new>

#include "core/catch.h"
#include "host/host.h"

namespace mxshim {

// Holds an owner's turn for a scope; a null owner needs none.
class Turn {
 public:
  explicit Turn(MXShimOwner *owner)
      : status(owner ? mxshim_owner_enter(owner, &pointer) : MXSHIM_OK), owner_(owner) {}
  Turn(const Turn &) = delete;
  // May unwind: leaving can destroy a Python state on a thread that Python is ending.
  ~Turn() noexcept(false) {
    if (owner_ && !status) mxshim_owner_leave(owner_);
  }

  void *pointer = nullptr;
  const int status;

 private:
  MXShimOwner *const owner_;
};

// Records the failure with the messages from `first_message` on. For MXSHIM_THREW, call it while
// the exception is being handled.
int fail_in_library(const MXShimLibrary &library, int status, int first_message) noexcept;

// Runs `call`, which returns nonzero for success. The caller holds any turn that is needed.
template <class Call>
int catching(const MXShimLibrary &library, Call &&call) {
  int first_message = -1;
  try {
    if (library.entries._msgSize) first_message = library.entries._msgSize();
    return call() ? MXSHIM_OK : fail_in_library(library, MXSHIM_FAILED, first_message);
  } catch (abi::__forced_unwind &) {
    throw;  // pthread_exit, which must reach the top of the thread
  } catch (...) {
    return fail_in_library(library, MXSHIM_THREW, first_message);
  }
}

template <class Call>
int guarded(const MXShimLibrary &library, bool exclusive, Call &&call) {
  Turn turn(exclusive ? library.turns : nullptr);
  return turn.status ? mxshim_fail(turn.status, nullptr) : catching(library, call);
}

template <class Call>
int guarded(const MXShimHost &host, Call &&call) {
  return guarded(*host.library, host.exclusive, call);
}

// Runs code of ours that allocates, and returns its status.
template <class Body>
int allocating(Body &&body) {
  try {
    return body();
  } catch (const std::bad_alloc &) {
    return mxshim_fail(MXSHIM_NO_MEMORY, nullptr);
  }
}

}  // namespace mxshim
#endif
