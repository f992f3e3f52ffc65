// The CPU RNG states that every kernel is offered.
#ifndef MXSHIM_HOST_RNG_H_
#define MXSHIM_HOST_RNG_H_

#include <cstdint>

namespace mxshim {

struct RngStates;

// The calling thread's own states if it called `mxshim_seed`, or else unpredictable ones that
// no other call has for as long as this object lives. Throws std::bad_alloc.
class RngLoan {
 public:
  RngLoan();
  RngLoan(const RngLoan &) = delete;
  ~RngLoan();
  void *get() const { return states_; }

 private:
  RngStates *states_;
  bool borrowed_, watched_;
  uint64_t position_ = 0;
};

}  // namespace mxshim
#endif
