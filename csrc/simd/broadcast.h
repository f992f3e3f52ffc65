/* Walking contiguous arrays, of which some inputs may be broadcast. */
#ifndef MXSHIM_PACKET_BROADCAST_H_
#define MXSHIM_PACKET_BROADCAST_H_

#include "simd/run.h"

/* Element i of the pass is element i / repeat % count of the input. That describes a row, a column,
 * a value for each channel and a single value. */
typedef struct {
  size_t count, repeat;
} MXShimCycle;

typedef struct {
  const MXShimPass *pass;
  char *data[MXSHIM_MAX_OPERANDS];
  uint32_t cyclic; /* a bit for each input that has a cycle */
  MXShimCycle cycles[MXSHIM_MAX_OPERANDS];
} MXShimOperands;

/* An MXShimWalk over MXShimOperands. */
bool mxshim_walk_operands(void *operands, int worker, size_t start, size_t stop,
                          MXShimEvaluator *evaluator);

#endif
