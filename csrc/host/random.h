// The CPU random states that every kernel is offered.
#ifndef MXSHIM_HOST_RANDOM_H_
#define MXSHIM_HOST_RANDOM_H_

#include <cstdint>

namespace mxshim {

struct Streams;

// The calling thread's own streams if it called `mxshim_seed`, or else unpredictable ones that
// no other call has for as long as this object lives. Throws std::bad_alloc.
class StreamsLoan {
 public:
  StreamsLoan();
  StreamsLoan(const StreamsLoan &) = delete;
  ~StreamsLoan();
  void *get() const { return streams_; }

 private:
  Streams *streams_;
  bool borrowed_, watched_;
  uint64_t position_ = 0;
};

}  // namespace mxshim
#endif
