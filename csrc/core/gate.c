#include "core/gate.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "core/owner.h"

static atomic_bool shut;
static atomic_long inside;
static _Thread_local long inside_on_this_thread;

bool mxshim_gate_enter(void) {
  inside++; /* first, so that mxshim_gate_shut either sees this or is seen */
  if (shut) {
    inside--;
    return false;
  }
  inside_on_this_thread++;
  return true;
}

void mxshim_gate_leave(const bool *entered) {
  if (!*entered) return;
  inside_on_this_thread--;
  inside--;
}

void mxshim_gate_shut(void) {
  shut = true;
  for (int ms = 0; ms < 1000 * MXSHIM_TIMEOUT_SECONDS && inside > inside_on_this_thread; ms++) {
    usleep(1000);
  }
}

static void reset_in_child(void) { inside = inside_on_this_thread; }

__attribute__((constructor)) static void handle_forks(void) {
  pthread_atfork(NULL, NULL, reset_in_child);
}
