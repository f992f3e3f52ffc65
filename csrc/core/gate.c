#include "core/gate.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "core/lanes.h"
#include "core/owner.h"

static atomic_bool shut;
static struct {
  _Alignas(MXSHIM_CACHE_LINE) atomic_long inside;
} lanes[MXSHIM_NUM_LANES];
static _Thread_local long inside_on_this_thread;

bool mxshim_gate_enter(void) {
  atomic_long *inside = &lanes[mxshim_lane()].inside;
  ++*inside; /* first, so that mxshim_gate_shut either sees this or is seen */
  if (shut) {
    --*inside;
    return false;
  }
  inside_on_this_thread++;
  return true;
}

void mxshim_gate_leave(const bool *entered) {
  if (!*entered) return;
  inside_on_this_thread--;
  lanes[mxshim_lane()].inside--;
}

static bool others_are_inside(void) {
  long count = 0;
  for (int lane = 0; lane < MXSHIM_NUM_LANES; lane++) count += lanes[lane].inside;
  return count > inside_on_this_thread;
}

void mxshim_gate_shut(void) {
  shut = true;
  for (int ms = 0; ms < 1000 * MXSHIM_TIMEOUT_SECONDS && others_are_inside(); ms++) usleep(1000);
}

static void reset_in_child(void) {
  for (int lane = 0; lane < MXSHIM_NUM_LANES; lane++) lanes[lane].inside = 0;
  lanes[mxshim_lane()].inside = inside_on_this_thread;
}

__attribute__((constructor)) static void handle_forks(void) {
  pthread_atfork(NULL, NULL, reset_in_child);
}
