#include "core/owner.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <time.h>

#include "core/status.h"

/* An owner's `turn` is the address of the Thread that holds it, or 0. An uncontended call takes
 * and gives it back with one compare-and-swap each. While this bit is set those fail, and `turn`
 * changes only under the mutex. */
enum { SLOW = 1 };

typedef struct Thread {
  MXShimOwner *waiting_for;
  struct Thread *next_waiter;
  enum { WAITS_FOREVER, WAITS_BRIEFLY, WAITS_NO_MORE } patience;
} Thread;

struct MXShimOwner {
  atomic_uintptr_t turn;
  void *pointer;
  MXShimDestroy destroy;
  int kind;
  int status;     /* MXSHIM_OK, MXSHIM_CLOSED or MXSHIM_TORN */
  bool live;      /* still in `owners`: the pointer has not been destroyed */
  bool abandoned; /* freed while held, so the holder frees it */
  Thread *waiters;
  LIST_ENTRY(MXShimOwner) link;
};

/* One mutex guards everything else, so deadlock detection and fork see a consistent picture. It is
 * never held while a library runs. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_passed = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, MXShimOwner) owners[MXSHIM_NUM_KINDS];
static long live_counts[MXSHIM_NUM_KINDS];
static bool all_closed;
static _Thread_local Thread self;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* The answer holds until the mutex is next released. */
static Thread *holder_of(MXShimOwner *owner) {
  return (Thread *)(atomic_fetch_or(&owner->turn, SLOW) & ~(uintptr_t)SLOW);
}

static void give_turn(MXShimOwner *owner, Thread *thread) {
  owner->turn = (uintptr_t)thread | (owner->status || owner->waiters ? SLOW : 0);
}

static struct timespec deadline(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  time.tv_sec += MXSHIM_PATIENCE_SECONDS;
  return time;
}

static Thread **queue_position(MXShimOwner *owner, Thread *thread) {
  Thread **position = &owner->waiters;
  while (*position != thread) position = &(*position)->next_waiter;
  return position;
}

static int take_turn(MXShimOwner *owner) {
  Thread *blocker = holder_of(owner);
  if (!blocker) {
    give_turn(owner, &self);
    return MXSHIM_OK;
  }
  for (; blocker; blocker = blocker->waiting_for ? holder_of(blocker->waiting_for) : NULL) {
    if (blocker == &self) return MXSHIM_DEADLOCK;
  }
  self.waiting_for = owner;
  self.next_waiter = NULL;
  *queue_position(owner, NULL) = &self;
  const struct timespec limit = deadline();
  while (self.waiting_for && self.patience != WAITS_NO_MORE) {
    if (self.patience == WAITS_FOREVER) {
      pthread_cond_wait(&turn_passed, &mutex);
    } else if (pthread_cond_timedwait(&turn_passed, &mutex, &limit)) {
      self.patience = WAITS_NO_MORE;
    }
  }
  if (!self.waiting_for) return MXSHIM_OK;
  *queue_position(owner, &self) = self.next_waiter;
  self.waiting_for = NULL;
  return MXSHIM_GAVE_UP;
}

static void forget(MXShimOwner *owner) {
  owner->live = false;
  LIST_REMOVE(owner, link);
  live_counts[owner->kind]--;
}

/* The first holder to finish with a closed owner destroys its pointer. */
static void end_turn(MXShimOwner *owner) {
  if (owner->status == MXSHIM_CLOSED && owner->live) {
    unlock();
    owner->destroy(owner->pointer);
    lock();
    forget(owner);
  }
  Thread *next = owner->waiters;
  if (next) {
    owner->waiters = next->next_waiter;
    next->waiting_for = NULL;
  }
  give_turn(owner, next);
  if (!next && owner->abandoned) free(owner);
  pthread_cond_broadcast(&turn_passed);
}

MXShimOwner *mxshim_owner_new(int kind, void *pointer, MXShimDestroy destroy) {
  MXShimOwner *owner = malloc(sizeof *owner);
  if (!owner) return NULL;
  *owner = (MXShimOwner){.pointer = pointer, .destroy = destroy, .kind = kind, .live = true};
  lock();
  LIST_INSERT_HEAD(&owners[kind], owner, link);
  live_counts[kind]++;
  unlock();
  return owner;
}

int mxshim_owner_enter(MXShimOwner *owner, void **pointer) {
  *pointer = owner->pointer;
  uintptr_t nobody = 0;
  if (atomic_compare_exchange_strong(&owner->turn, &nobody, (uintptr_t)&self)) return MXSHIM_OK;
  lock();
  int status = owner->status ? owner->status : take_turn(owner);
  if (!status && (status = owner->status)) end_turn(owner); /* closed while this thread waited */
  unlock();
  return status;
}

void mxshim_owner_leave(MXShimOwner *owner) {
  uintptr_t mine = (uintptr_t)&self;
  if (atomic_compare_exchange_strong(&owner->turn, &mine, 0)) return;
  lock();
  end_turn(owner);
  unlock();
}

static void close_locked(MXShimOwner *owner, bool abandon) {
  if (!owner->status) {
    owner->status = MXSHIM_CLOSED;
    if (abandon && owner->kind == MXSHIM_KIND_GPU_STATE) forget(owner);
  }
  const bool worth_waiting = owner->live && !all_closed;
  const bool holding = (worth_waiting || !holder_of(owner)) && take_turn(owner) == MXSHIM_OK;
  owner->abandoned |= abandon;
  if (holding) end_turn(owner);
}

static int close_owner(MXShimOwner *owner, bool abandon) {
  const bool failed_earlier = mxshim_failure_status(); /* that one is for another caller */
  lock();
  close_locked(owner, abandon);
  unlock();
  return failed_earlier ? MXSHIM_OK : mxshim_failure_status();
}

int mxshim_owner_close(MXShimOwner *owner) { return close_owner(owner, false); }

int mxshim_owner_free(MXShimOwner *owner) { return close_owner(owner, true); }

int mxshim_owner_is_closed(MXShimOwner *owner) {
  lock();
  const int status = owner->status;
  unlock();
  return status != MXSHIM_OK;
}

long mxshim_live_count(int kind) {
  lock();
  const long count = live_counts[kind];
  unlock();
  return count;
}

static MXShimOwner *newest_open(int kind) {
  MXShimOwner *owner = LIST_FIRST(&owners[kind]);
  while (owner && owner->status) owner = LIST_NEXT(owner, link);
  return owner;
}

void mxshim_close_all(void) {
  lock();
  self.patience = WAITS_BRIEFLY;
  for (int kind = MXSHIM_KIND_STATE; kind <= MXSHIM_KIND_PYTHON_STATE; kind++) {
    for (MXShimOwner *owner; (owner = newest_open(kind));) close_locked(owner, false);
  }
  all_closed = true;
  unlock();
}

static bool is_other(uintptr_t turn) {
  turn &= ~(uintptr_t)SLOW;
  return turn && turn != (uintptr_t)&self;
}

/* Returns with the mutex held and every library slow, so that no call can start. */
static void lock_when_libraries_idle(void) {
  lock();
  const struct timespec limit = deadline();
  bool busy;
  do {
    busy = false;
    MXShimOwner *library;
    LIST_FOREACH(library, &owners[MXSHIM_KIND_LIBRARY], link) {
      busy |= is_other((uintptr_t)holder_of(library));
    }
  } while (busy && self.patience != WAITS_NO_MORE &&
           !pthread_cond_timedwait(&turn_passed, &mutex, &limit));
}

void mxshim_settle(void) {
  lock_when_libraries_idle();
  unlock();
}

/* Only the forking thread lives on. A state that another thread was using is half-written: it can
 * be neither used nor destroyed. */
static void reset_in_child(void) {
  for (int kind = 0; kind < MXSHIM_NUM_KINDS; kind++) {
    for (MXShimOwner *owner = LIST_FIRST(&owners[kind]), *next; owner; owner = next) {
      next = LIST_NEXT(owner, link);
      if (owner->waiters) owner->waiters = NULL; /* tested first, to leave shared pages clean */
      if (!is_other(owner->turn)) continue;
      if (kind != MXSHIM_KIND_LIBRARY) {
        owner->status = MXSHIM_TORN;
        forget(owner);
      }
      give_turn(owner, NULL);
    }
  }
  pthread_cond_init(&turn_passed, NULL);
  unlock();
}

__attribute__((constructor(MXSHIM_OWNER_PRIORITY))) static void handle_forks(void) {
  pthread_atfork(lock_when_libraries_idle, unlock, reset_in_child);
}
