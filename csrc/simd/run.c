#include "simd/run.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "simd/pool.h"

/* Tasks depend on the size alone, and their sums are added in order, so the number of threads
 * cannot change a result. */
enum { TASK_UNIT = 8192, MAX_TASKS = 1024 };

typedef struct {
  const MXShimPass *pass;
  const double *scalars;
  int num_scalars, workers;
  MXShimWalk walk;
  void *arrays;
  size_t size, task_size, num_tasks;
  MXShimSum *sums; /* by task */
  atomic_size_t next_task;
  atomic_bool failed;
} Job;

static void work(void *context, int worker) {
  Job *job = context;
  MXShimEvaluatorRoom room;
  MXShimEvaluator *evaluator =
      mxshim_evaluator_new(job->pass, job->scalars, job->num_scalars, &room);
  if (!evaluator) {
    job->failed = true;
    return;
  }
  for (size_t task = job->next_task; task < job->num_tasks;) {
    /* A thread claims many tasks at first, to stay off the others' pages, and then fewer and fewer,
     * so that all finish together. */
    const size_t left = job->num_tasks - task;
    const size_t end = task + (job->workers == 1 ? left : 1 + left / (2 * job->workers));
    if (!atomic_compare_exchange_weak(&job->next_task, &task, end)) continue;
    for (const size_t step = job->sums ? 1 : end - task; task < end; task += step) {
      const size_t stop = (task + step) * job->task_size;
      if (!job->walk(job->arrays, worker, task * job->task_size,
                     stop < job->size ? stop : job->size, evaluator)) {
        job->failed = true;
      }
      if (job->sums) mxshim_evaluator_take_sums(evaluator, job->sums + task * job->pass->num_sums);
    }
  }
  mxshim_evaluator_free(evaluator);
}

/* Appends the pass's outputs to the `*count` scalars that it reads. */
static bool derive_scalars(const MXShimPass *pass, double *scalars, int *count) {
  if (!pass->code) return true;
  MXShimEvaluatorRoom room;
  MXShimEvaluator *evaluator = mxshim_evaluator_new(pass, scalars, *count, &room);
  if (!evaluator) return false;
  char *outputs[pass->num_outputs];
  for (int i = 0; i < pass->num_outputs; i++) outputs[i] = (char *)&scalars[(*count)++];
  mxshim_evaluate(evaluator, outputs, 1);
  mxshim_evaluator_free(evaluator);
  return true;
}

int mxshim_program_workers(const MXShimProgram *program, size_t size) {
  if (size < 2 * program->elements_per_thread) return 1;
  const size_t worthwhile = size / program->elements_per_thread;
  return worthwhile < (size_t)program->max_threads ? (int)worthwhile : program->max_threads;
}

int mxshim_program_scalars(const MXShimProgram *program) {
  return program->num_arguments + program->num_constants + program->before.num_outputs +
         program->main.num_sums + program->after.num_outputs;
}

bool mxshim_program_run(const MXShimProgram *program, double *scalars, size_t size, MXShimWalk walk,
                        void *arrays) {
  memcpy(scalars + program->num_arguments, program->constants,
         program->num_constants * sizeof(double));
  int count = program->num_arguments + program->num_constants;
  if (!derive_scalars(&program->before, scalars, &count)) return false;

  const int num_sums = program->main.num_sums;
  Job job = {.pass = &program->main, .scalars = scalars, .num_scalars = count,
             .workers = mxshim_program_workers(program, size), .walk = walk, .arrays = arrays,
             .size = size, .task_size = (size / (TASK_UNIT * MAX_TASKS) + 1) * TASK_UNIT};
  job.num_tasks = (size + job.task_size - 1) / job.task_size;
  MXShimSum few_sums[8];
  const size_t sums_bytes = job.num_tasks * num_sums * sizeof *job.sums;
  if (num_sums) job.sums = sums_bytes <= sizeof few_sums ? few_sums : malloc(sums_bytes);
  if (num_sums && !job.sums) return false;
  if (job.pass->code) mxshim_share_work(work, &job, job.workers);
  for (int i = 0; i < num_sums && !job.failed; i++) {
    double high = 0, low = 0;
    for (size_t task = 0; task < job.num_tasks; task++) {
      MXSHIM_ADD_EXACTLY(high, low, job.sums[task * num_sums + i].high);
      low += job.sums[task * num_sums + i].low;
    }
    scalars[count++] = isfinite(high) ? high + low : high; /* an infinity makes `low` a NaN */
  }
  if (job.sums != few_sums) free(job.sums);
  return !job.failed && derive_scalars(&program->after, scalars, &count);
}
