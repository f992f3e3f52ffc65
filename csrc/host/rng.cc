#include "host/rng.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include "core/lanes.h"
#include "host/guard.h"

namespace mxshim {

struct RngStates {
  static constexpr unsigned kCount = 1024;

  explicit RngStates(uint32_t value) { seed(value); }
  void seed(uint32_t value) {
    for (unsigned i = 0; i < kCount; i++) new (&engines[i]) std::mt19937(127 * value + i);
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

__thread ThreadData this_thread;

namespace {

// A set is 5 MB and takes milliseconds to seed. The first few unseeded threads each keep one, and
// the rest borrow one for each call, so memory follows the calls at once and not the threads.
constexpr int kMostKeepers = 2;
std::atomic<int> num_keepers;
constexpr int kSparesInLane = MXSHIM_CACHE_LINE / sizeof(void *);
constexpr int kNumSpares = MXSHIM_NUM_LANES * kSparesInLane;
alignas(MXSHIM_CACHE_LINE) std::atomic<RngStates *> spare[kNumSpares];
pthread_key_t lets_go_at_thread_exit;

// Each thread starts its search in its own lane, where it has most likely left a set.
RngStates *borrow() {
  for (int i = 0, first = mxshim_lane() * kSparesInLane; i < kNumSpares; i++) {
    auto &slot = spare[(first + i) % kNumSpares];
    if (!slot.load(std::memory_order_relaxed)) continue;
    if (RngStates *states = slot.exchange(nullptr)) return states;
  }
  return new RngStates(std::random_device{}());
}

void give_back(RngStates *states) {
  for (int i = 0, first = mxshim_lane() * kSparesInLane; i < kNumSpares; i++) {
    RngStates *empty = nullptr;
    if (spare[(first + i) % kNumSpares].compare_exchange_strong(empty, states)) return;
  }
  delete states;
}

void keep_for_thread(RngStates *states) {
  pthread_setspecific(lets_go_at_thread_exit, this_thread.rng = states);
}

// A child must not repeat what its parent draws next. A kernel that forked may still be using the
// thread's own set, so that one is left in place.
void forget_in_child() {
  for (auto &slot : spare) delete slot.exchange(nullptr);
  keep_for_thread(nullptr);
  this_thread.seeded = false, num_keepers = 0;
}

__attribute__((constructor)) void set_up() {
  pthread_key_create(&lets_go_at_thread_exit, [](void *) {
    RngStates *states = std::exchange(this_thread.rng, nullptr);
    if (std::exchange(this_thread.seeded, false)) return delete states;
    give_back(states);
    num_keepers--;
  });
  pthread_atfork(nullptr, nullptr, forget_in_child);
}

}  // namespace

void RngLoan::begin() {
  if (!states_) {
    states_ = borrow();
    int keepers = num_keepers.load(std::memory_order_relaxed);
    borrowed_ =
        keepers >= kMostKeepers || !num_keepers.compare_exchange_strong(keepers, keepers + 1);
    if (!borrowed_) keep_for_thread(states_);
  }
  if ((watched_ = this_thread.watching)) position_ = states_->position();
}

void RngLoan::end() {
  if (watched_) this_thread.drew |= position_ != states_->position();
  if (borrowed_) give_back(states_);
}

}  // namespace mxshim

using namespace mxshim;

int mxshim_watch_draws(int watch) {
  this_thread.watching = watch;
  return std::exchange(this_thread.drew, false);
}

uint64_t mxshim_draw(void) try {
  const RngLoan loan(this_thread);
  std::mt19937 &engine = static_cast<RngStates *>(loan.get())->engines[0];
  const uint64_t high = engine();
  return high << 32 | engine() | 1;
} catch (const std::bad_alloc &) {
  return 0;
}

int mxshim_seed(uint32_t seed) {
  return locked(nullptr, [&] {
    if (this_thread.rng && !this_thread.seeded) num_keepers--;
    if (this_thread.rng) this_thread.rng->seed(seed);
    else keep_for_thread(new RngStates(seed));
    this_thread.seeded = true;
    return +MXSHIM_OK;
  });
}

void mxshim_rng_free(MXShimRng *rng) { delete static_cast<RngStates *>(rng->states); }

int mxshim_run_drawing(const MXShimPlan *plan, MXShimOwner *state, MXShimRun *run, MXShimRng *rng) {
  // Runs that overlap have no order to repeat, so the later one draws as usual.
  if (__atomic_test_and_set(&rng->in_use, __ATOMIC_ACQUIRE)) {
    return mxshim_run_with(plan, state, run);
  }
  struct Restore {
    ~Restore() {
      this_thread.rng = states, this_thread.seeded = seeded;
      __atomic_clear(in_use, __ATOMIC_RELEASE);
    }
    bool *in_use;
    RngStates *states;
    bool seeded;
  } restore{&rng->in_use, this_thread.rng, this_thread.seeded};
  return locked(nullptr, [&] {
    if (!rng->states) rng->states = new RngStates(rng->seed);
    else if (!rng->is_seeded) static_cast<RngStates *>(rng->states)->seed(rng->seed);
    rng->is_seeded = true;
    this_thread.rng = static_cast<RngStates *>(rng->states), this_thread.seeded = true;
    return mxshim_run_with(plan, state, run);
  });
}
