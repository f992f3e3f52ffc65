#include "core/lanes.h"

#include <stdatomic.h>

int mxshim_lane(void) {
  static atomic_uint next;
  static _Thread_local int lane_plus_one;
  if (__builtin_expect(!lane_plus_one, 0)) lane_plus_one = 1 + next++ % MXSHIM_NUM_LANES;
  return lane_plus_one - 1;
}
