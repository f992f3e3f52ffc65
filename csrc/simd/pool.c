#include "simd/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

static struct {
  pthread_mutex_t mutex;
  pthread_cond_t offered, finished;
  int threads;
  bool busy; /* one job at a time: a second caller works alone */
  void (*work)(void *, int);
  void *context;
  fenv_t rounding; /* the caller's, which includes flush-to-zero */
  atomic_int joined, wanted, working;
} pool;

/* Sleeping and waking takes as long as a mid-sized kernel, so the caller and the workers first spin
 * for about that long. They yield as they spin, so that other threads can run. */
#define LINGER_WHILE(condition) for (int spin = 0; spin < 100 && (condition); spin++) sched_yield()

/* The mutex is held only briefly, so spinning for it is cheaper than sleeping. */
static void lock(void) {
  int busy;
  LINGER_WHILE((busy = pthread_mutex_trylock(&pool.mutex)));
  if (busy) pthread_mutex_lock(&pool.mutex);
}

static void *help(void *unused) {
  for (;;) {
    LINGER_WHILE(pool.joined >= pool.wanted);
    lock();
    while (pool.joined >= pool.wanted) pthread_cond_wait(&pool.offered, &pool.mutex);
    const int worker = ++pool.joined;
    pool.working++;
    pthread_mutex_unlock(&pool.mutex);
    fesetenv(&pool.rounding);
    pool.work(pool.context, worker);
    lock();
    if (--pool.working == 0) pthread_cond_signal(&pool.finished);
    pthread_mutex_unlock(&pool.mutex);
  }
  return unused;
}

static void grow_to(int threads) {
  sigset_t all, previous; /* workers block all signals, to leave them to the application */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  for (pthread_t thread; pool.threads < threads && !pthread_create(&thread, NULL, help, NULL);) {
    pthread_detach(thread);
    pool.threads++;
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static bool offer(void (*work)(void *, int), void *context, int helpers) {
  lock();
  const bool ours = !pool.busy;
  if (ours) {
    if (pool.threads < helpers) grow_to(helpers);
    pool.busy = true, pool.work = work, pool.context = context;
    pool.joined = 0;
    pool.wanted = helpers;
    fegetenv(&pool.rounding);
  }
  pthread_mutex_unlock(&pool.mutex);
  for (int i = 0; ours && i < helpers; i++) pthread_cond_signal(&pool.offered);
  return ours;
}

void mxshim_share_work(void (*work)(void *, int), void *context, int workers) {
  const bool shared = workers > 1 && offer(work, context, workers - 1);
  work(context, 0);
  if (!shared) return;
  LINGER_WHILE(pool.working);
  lock();
  pool.wanted = 0;
  while (pool.working) pthread_cond_wait(&pool.finished, &pool.mutex);
  pool.busy = false;
  pthread_mutex_unlock(&pool.mutex);
}

static void start_empty(void) {
  pool = (__typeof__(pool)){.mutex = PTHREAD_MUTEX_INITIALIZER,
                            .offered = PTHREAD_COND_INITIALIZER,
                            .finished = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void set_up(void) {
  start_empty();
  pthread_atfork(NULL, NULL, start_empty);
}
