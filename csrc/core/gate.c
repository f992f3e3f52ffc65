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
struct MXShimVisitor {
  atomic_long *lane;
  long depth;
};
static _Thread_local MXShimVisitor own;

MXShimVisitor *mxshim_gate_enter(void) {
  MXShimVisitor *visitor = &own;
  __asm__("" : "+r"(visitor)); /* Otherwise each use looks the thread's address up again. */
  if (!visitor->lane) visitor->lane = &lanes[mxshim_lane()].inside;
  ++*visitor->lane; /* first, so that mxshim_gate_shut either sees this or is seen */
  if (shut) {
    --*visitor->lane;
    return NULL;
  }
  visitor->depth++;
  return visitor;
}

void mxshim_gate_leave(MXShimVisitor *const *visitor) {
  if (!*visitor) return;
  (*visitor)->depth--;
  --*(*visitor)->lane;
}

static bool others_are_inside(void) {
  long count = 0;
  for (int lane = 0; lane < MXSHIM_NUM_LANES; lane++) count += lanes[lane].inside;
  return count > own.depth;
}

void mxshim_gate_shut(void) {
  shut = true;
  for (int ms = 0; ms < 1000 * MXSHIM_TIMEOUT_SECONDS && others_are_inside(); ms++) usleep(1000);
}

static void reset_in_child(void) {
  for (int lane = 0; lane < MXSHIM_NUM_LANES; lane++) lanes[lane].inside = 0;
  lanes[mxshim_lane()].inside = own.depth;
}

__attribute__((constructor)) static void handle_forks(void) {
  pthread_atfork(NULL, NULL, reset_in_child);
}
