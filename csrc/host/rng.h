// The CPU RNG states that every kernel is offered.
#ifndef MXSHIM_HOST_RNG_H_
#define MXSHIM_HOST_RNG_H_

#include <cstddef>
#include <cstdint>

namespace mxshim {

struct RngStates;

// What the host keeps for a thread. It is one variable, as finding each thread-local costs a call.
struct ThreadData {
  RngStates *rng;  // its own, or null
  bool seeded, watching, drew;
  size_t next_version, versions_left;
};
extern __thread ThreadData this_thread;

// The empty asm makes the compiler keep the address, which it would otherwise find at each use.
inline ThreadData &find_this_thread() {
  ThreadData *thread = &this_thread;
  __asm__("" : "+r"(thread));
  return *thread;
}

// The thread's own states, or else unpredictable ones that no other thread has for as long as this
// object lives. Throws std::bad_alloc.
class RngLoan {
 public:
  explicit RngLoan(ThreadData &thread) : states_(thread.rng) {
    if (!states_ || thread.watching) begin();
  }
  RngLoan(const RngLoan &) = delete;
  ~RngLoan() {
    if (borrowed_ || watched_) end();
  }
  void *get() const { return states_; }

 private:
  __attribute__((noinline)) void begin();
  __attribute__((noinline)) void end();

  RngStates *states_;
  bool borrowed_ = false, watched_ = false;
  uint64_t position_;
};

}  // namespace mxshim
#endif
