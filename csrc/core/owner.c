#include "core/owner.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <time.h>

#include "core/status.h"

/* How long fork and exit wait for a call on another thread, which may never end. */
enum { PATIENCE_SECONDS = 1 };

typedef struct Thread {
  MXShimOwner *waiting_for;
  struct Thread *next_waiter;
  enum { WAITS_FOREVER, WAITS_BRIEFLY, WAITS_NO_MORE } patience;
} Thread;

struct MXShimOwner {
  void *pointer;
  MXShimDestroy destroy;
  int kind;
  int status;     /* MXSHIM_OK, MXSHIM_CLOSED or MXSHIM_TORN */
  bool live;      /* still in `owners`: the pointer has not been destroyed */
  bool abandoned; /* freed while held, so the holder frees it */
  Thread *holder, *waiters;
  LIST_ENTRY(MXShimOwner) link;
};

/* One mutex guards all of this file's data, so deadlock detection and fork see a consistent
 * picture. It is never held while a library runs. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_passed = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, MXShimOwner) owners[MXSHIM_NUM_KINDS];
static long live_counts[MXSHIM_NUM_KINDS];
static _Thread_local Thread self;

static struct timespec deadline(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  time.tv_sec += PATIENCE_SECONDS;
  return time;
}

static Thread **queue_position(MXShimOwner *owner, Thread *thread) {
  Thread **position = &owner->waiters;
  while (*position != thread) position = &(*position)->next_waiter;
  return position;
}

static int wait_for_turn(MXShimOwner *owner) {
  for (Thread *blocker = owner->holder; blocker;) {
    if (blocker == &self) return MXSHIM_DEADLOCK;
    blocker = blocker->waiting_for ? blocker->waiting_for->holder : NULL;
  }
  self.waiting_for = owner;
  self.next_waiter = NULL;
  *queue_position(owner, NULL) = &self;
  const struct timespec limit = deadline();
  while (owner->holder != &self && self.patience != WAITS_NO_MORE) {
    if (self.patience == WAITS_FOREVER) {
      pthread_cond_wait(&turn_passed, &mutex);
    } else if (pthread_cond_timedwait(&turn_passed, &mutex, &limit)) {
      self.patience = WAITS_NO_MORE;
    }
  }
  if (owner->holder == &self) return MXSHIM_OK;
  *queue_position(owner, &self) = self.next_waiter;
  self.waiting_for = NULL;
  return MXSHIM_GAVE_UP;
}

static int take_turn(MXShimOwner *owner) {
  if (owner->holder) return wait_for_turn(owner);
  owner->holder = &self;
  return MXSHIM_OK;
}

static void forget(MXShimOwner *owner) {
  owner->live = false;
  LIST_REMOVE(owner, link);
  live_counts[owner->kind]--;
}

/* The first holder to finish with a closed owner destroys its pointer. */
static void end_turn(MXShimOwner *owner) {
  if (owner->status == MXSHIM_CLOSED && owner->live) {
    pthread_mutex_unlock(&mutex);
    owner->destroy(owner->pointer);
    pthread_mutex_lock(&mutex);
    forget(owner);
  }
  Thread *next = owner->holder = owner->waiters;
  if (next) {
    owner->waiters = next->next_waiter;
    next->waiting_for = NULL;
  } else if (owner->abandoned) {
    free(owner);
  }
  pthread_cond_broadcast(&turn_passed);
}

MXShimOwner *mxshim_owner_new(int kind, void *pointer, MXShimDestroy destroy) {
  MXShimOwner *owner = malloc(sizeof *owner);
  if (!owner) return NULL;
  *owner = (MXShimOwner){.pointer = pointer, .destroy = destroy, .kind = kind, .live = true};
  pthread_mutex_lock(&mutex);
  LIST_INSERT_HEAD(&owners[kind], owner, link);
  live_counts[kind]++;
  pthread_mutex_unlock(&mutex);
  return owner;
}

int mxshim_owner_enter(MXShimOwner *owner, void **pointer) {
  pthread_mutex_lock(&mutex);
  int status = owner->status ? owner->status : take_turn(owner);
  if (!status && owner->status) { /* closed while this thread waited */
    status = owner->status;
    end_turn(owner);
  } else {
    *pointer = owner->pointer;
  }
  pthread_mutex_unlock(&mutex);
  return status;
}

void mxshim_owner_leave(MXShimOwner *owner) {
  pthread_mutex_lock(&mutex);
  end_turn(owner);
  pthread_mutex_unlock(&mutex);
}

static int close_owner(MXShimOwner *owner, bool abandon) {
  const int earlier = mxshim_failure_status();
  pthread_mutex_lock(&mutex);
  if (!owner->status) owner->status = MXSHIM_CLOSED;
  const bool holding = (owner->live || !owner->holder) && take_turn(owner) == MXSHIM_OK;
  owner->abandoned |= abandon;
  if (holding) end_turn(owner);
  pthread_mutex_unlock(&mutex);
  return earlier ? MXSHIM_OK : mxshim_failure_status();
}

int mxshim_owner_close(MXShimOwner *owner) { return close_owner(owner, false); }

int mxshim_owner_free(MXShimOwner *owner) { return close_owner(owner, true); }

int mxshim_owner_is_closed(MXShimOwner *owner) {
  pthread_mutex_lock(&mutex);
  const int status = owner->status;
  pthread_mutex_unlock(&mutex);
  return status != MXSHIM_OK;
}

long mxshim_live_count(int kind) {
  pthread_mutex_lock(&mutex);
  const long count = live_counts[kind];
  pthread_mutex_unlock(&mutex);
  return count;
}

static MXShimOwner *newest_open(int kind) {
  MXShimOwner *owner = LIST_FIRST(&owners[kind]);
  while (owner && owner->status) owner = LIST_NEXT(owner, link);
  return owner;
}

void mxshim_close_all(void) {
  pthread_mutex_lock(&mutex);
  self.patience = WAITS_BRIEFLY;
  for (int kind = MXSHIM_KIND_LIBRARY + 1; kind < MXSHIM_NUM_KINDS; kind++) {
    for (MXShimOwner *owner; (owner = newest_open(kind));) {
      owner->status = MXSHIM_CLOSED;
      if (take_turn(owner) == MXSHIM_OK) end_turn(owner);
    }
  }
  pthread_mutex_unlock(&mutex);
}

static bool held_elsewhere(const MXShimOwner *owner) {
  return owner->holder && owner->holder != &self;
}

/* Returns with the mutex held, so that no call can start. */
static void lock_when_libraries_idle(void) {
  pthread_mutex_lock(&mutex);
  const struct timespec limit = deadline();
  for (;;) {
    MXShimOwner *busy = LIST_FIRST(&owners[MXSHIM_KIND_LIBRARY]);
    while (busy && !held_elsewhere(busy)) busy = LIST_NEXT(busy, link);
    if (!busy || self.patience == WAITS_NO_MORE) return;
    if (pthread_cond_timedwait(&turn_passed, &mutex, &limit)) return;
  }
}

static void unlock(void) { pthread_mutex_unlock(&mutex); }

void mxshim_settle(void) {
  lock_when_libraries_idle();
  unlock();
}

/* Only the forking thread lives on. What another thread was using is half-written: it can be
 * neither used nor destroyed. */
static void reset_in_child(void) {
  for (int kind = 0; kind < MXSHIM_NUM_KINDS; kind++) {
    for (MXShimOwner *owner = LIST_FIRST(&owners[kind]), *next; owner; owner = next) {
      next = LIST_NEXT(owner, link);
      if (owner->waiters) owner->waiters = NULL; /* tested first, to leave shared pages clean */
      if (!held_elsewhere(owner)) continue;
      owner->holder = NULL;
      if (kind == MXSHIM_KIND_LIBRARY) continue;
      owner->status = MXSHIM_TORN;
      forget(owner);
    }
  }
  pthread_cond_init(&turn_passed, NULL);
  unlock();
}

__attribute__((constructor)) static void handle_forks(void) {
  pthread_atfork(lock_when_libraries_idle, unlock, reset_in_child);
}
