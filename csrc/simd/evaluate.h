/* Running one pass of a program over contiguous memory, on one thread. */
#ifndef MXSHIM_PACKET_EVALUATE_H_
#define MXSHIM_PACKET_EVALUATE_H_

#include "simd/program.h"

/* The name of an arch, or NULL past the last one. */
const char *mxshim_arch_name(int arch);
bool mxshim_arch_available(int arch);

/* A block is small enough that one for every slot fits in the L1 cache. */
enum { MXSHIM_BLOCK_BYTES = 3840, MXSHIM_REPEAT_OVERRUN = 64 };

/* Writes `count` elements: each of `from` is there `repeat` times, but the first `skipped` times
 * fewer. It may write up to MXSHIM_REPEAT_OVERRUN bytes more. */
void mxshim_repeat(const MXShimPass *pass, void *to, const void *from, size_t repeat,
                   size_t skipped, size_t count);

/* A compensated sum. Its value is `high + low`, where `low` holds the rounding errors. */
typedef struct {
  double high, low;
} MXShimSum;

/* Adds `term` to `high`, and what that rounds away to `low`. For doubles, or packets of them. */
#define MXSHIM_ADD_EXACTLY(high, low, term)                                  \
  do {                                                                       \
    const __typeof__(high) sum = (high) + (term), from_term = sum - (high);  \
    (low) += ((high) - (sum - from_term)) + ((term) - from_term);            \
    (high) = sum;                                                            \
  } while (0)

typedef struct MXShimEvaluator MXShimEvaluator;

/* Most evaluators fit in this, on their caller's stack, which spares a small call a malloc. */
typedef struct {
  _Alignas(max_align_t) char bytes[8192];
} MXShimEvaluatorRoom;

/* Returns NULL when out of memory. `room` must outlive the evaluator. */
MXShimEvaluator *mxshim_evaluator_new(const MXShimPass *pass, const double *scalars, int count,
                                      MXShimEvaluatorRoom *room);
void mxshim_evaluator_free(MXShimEvaluator *evaluator);
/* `arrays` is the inputs, then the outputs, each with `size` elements. An output may be an input,
 * but must not overlap one in any other way. */
void mxshim_evaluate(MXShimEvaluator *evaluator, char *const *arrays, size_t size);
/* Copies the sums so far to `sums`, and resets them to zero. */
void mxshim_evaluator_take_sums(MXShimEvaluator *evaluator, MXShimSum *sums);

#endif
