/* Running a whole program: its scalars, its pass over the arrays on several threads, its sums. */
#ifndef MXSHIM_PACKET_RUN_H_
#define MXSHIM_PACKET_RUN_H_

#include "simd/evaluate.h"

/* Calls mxshim_evaluate on the elements from `start` to `stop`, and says whether it could. */
typedef bool (*MXShimWalk)(void *arrays, int worker, size_t start, size_t stop,
                           MXShimEvaluator *evaluator);

int mxshim_program_workers(const MXShimProgram *program, size_t size);
int mxshim_program_scalars(const MXShimProgram *program);

/* `scalars` starts with the arguments, and has room for mxshim_program_scalars(program) values.
 * Returns false if out of memory. */
bool mxshim_program_run(const MXShimProgram *program, double *scalars, size_t size, MXShimWalk walk,
                        void *arrays);

#endif
