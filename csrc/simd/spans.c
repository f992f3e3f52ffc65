#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "simd/spans.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "simd/pool.h"

/* More threads than this would only wait for memory. */
enum { SPAN_BYTES = 1 << 17, BYTES_FOR_A_THREAD = 1 << 19, MOST_THREADS = 4 };

typedef struct {
  MXShimSpanWork work;
  void *context;
  size_t count, span;
  atomic_size_t taken;
} Job;

static void take_spans(void *context, int worker) {
  (void)worker;
  Job *job = context;
  for (size_t at; (at = atomic_fetch_add(&job->taken, job->span)) < job->count;) {
    job->work(job->context, at, job->count - at < job->span ? job->count : at + job->span);
  }
}

static int threads_for(size_t size) {
  const size_t worthwhile = size / BYTES_FOR_A_THREAD;
  const int wanted = worthwhile < MOST_THREADS ? (int)worthwhile : MOST_THREADS;
  cpu_set_t cpus;
  if (wanted < 2 || sched_getaffinity(0, sizeof cpus, &cpus)) return 1;
  const int available = CPU_COUNT(&cpus);
  return wanted < available ? wanted : available;
}

void mxshim_share_spans(MXShimSpanWork work, void *context, size_t count, size_t item_size) {
  Job job = {work, context, count, SPAN_BYTES / item_size, 0};
  if (count > job.span) mxshim_share_work(take_spans, &job, threads_for(count * item_size));
  else if (count) work(context, 0, count);
}

static void zero_span(void *data, size_t begin, size_t end) {
  memset((char *)data + begin, 0, end - begin);
}

void mxshim_share_zeroing(void *data, size_t size) { mxshim_share_spans(zero_span, data, size, 1); }
