#include "host/rng.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include "host/guard.h"

namespace mxshim {

struct RngStates {
  static constexpr unsigned kCount = 1024;

  explicit RngStates(uint32_t first_seed) { seed(first_seed); }
  void seed(uint32_t first_seed) {
    for (unsigned i = 0; i < kCount; i++) new (&engines[i]) std::mt19937(first_seed + i);
  }

  // A state is its words and then an index. Every draw moves the index, and the words all change
  // before it comes round.
  __attribute__((noinline)) uint64_t position() const {
    uint64_t sum = 0, first, last;
    for (const std::mt19937 &state : engines) {
      std::memcpy(&first, &state, 8);
      std::memcpy(&last, reinterpret_cast<const char *>(&state + 1) - 8, 8);
      sum = (sum * 1021 + first) * 1021 + last;
    }
    return sum;
  }

  // Huge pages spare the page faults that would be most of a process's first call.
  static void *operator new(size_t size) {
    constexpr size_t kHugePage = 2 << 20;
    void *memory;
    if (posix_memalign(&memory, kHugePage, size)) throw std::bad_alloc();
    madvise(memory, size, MADV_HUGEPAGE);
    return memory;
  }
  static void operator delete(void *memory) { std::free(memory); }

  union {  // A union keeps the constructor from seeding each state twice.
    std::mt19937 engines[kCount];
  };
};

namespace {

// A set is 5 MB and takes milliseconds to seed, so unseeded threads borrow one for each call:
// memory follows the number of calls at once, not the number of threads.
std::atomic<RngStates *> spare[256];

thread_local struct {
  RngStates *seeded;
  bool watching, drew;
} mine;  // These are one variable, as finding each thread-local costs a call.
pthread_key_t frees_seeded_at_thread_exit;

void keep_for_thread(RngStates *states) {
  pthread_setspecific(frees_seeded_at_thread_exit, mine.seeded = states);
}

RngStates *borrow() {
  for (auto &slot : spare) {
    if (!slot.load(std::memory_order_relaxed)) continue;
    if (RngStates *states = slot.exchange(nullptr)) return states;
  }
  return new RngStates(std::random_device{}());
}

// A child must not repeat what its parent draws next. A kernel that forked may still be using the
// seeded set, so that one is left in place.
void forget_in_child() {
  for (auto &slot : spare) delete slot.exchange(nullptr);
  keep_for_thread(nullptr);
}

__attribute__((constructor)) void set_up() {
  pthread_key_create(&frees_seeded_at_thread_exit, [](void *states) {
    mine.seeded = nullptr;
    delete static_cast<RngStates *>(states);
  });
  pthread_atfork(nullptr, nullptr, forget_in_child);
}

}  // namespace

RngLoan::RngLoan() : states_(mine.seeded), borrowed_(!states_), watched_(mine.watching) {
  if (borrowed_) states_ = borrow();
  if (watched_) position_ = states_->position();
}

RngLoan::~RngLoan() {
  if (watched_) mine.drew |= position_ != states_->position();
  if (!borrowed_) return;
  for (auto &slot : spare) {
    RngStates *empty = nullptr;
    if (slot.compare_exchange_strong(empty, states_)) return;
  }
  delete states_;
}

}  // namespace mxshim

int mxshim_watch_draws(int watch) {
  mxshim::mine.watching = watch;
  return std::exchange(mxshim::mine.drew, false);
}

int mxshim_seed(uint32_t seed) {
  using namespace mxshim;
  const uint32_t first_seed = 127 * seed;
  return locked(nullptr, [&] {
    if (mine.seeded) mine.seeded->seed(first_seed);
    else keep_for_thread(new RngStates(first_seed));
    return +MXSHIM_OK;
  });
}
