#include "simd/broadcast.h"

#include <stdlib.h>
#include <string.h>

/* A short cycle is written out once, with a block to spare, and every block then reads that table.
 * A long one is read where it lies if it can be, and is otherwise written out for each block. */
enum { SHORT_CYCLE_BYTES = 4 * MXSHIM_BLOCK_BYTES };

typedef struct {
  char *buffer;
  size_t period; /* in elements */
  bool is_table;
} Expansion;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* Writes `count` elements of a cycle, from element `start` of the pass on. */
static void expand(const MXShimOperands *self, int input, char *to, size_t start, size_t count) {
  const MXShimCycle cycle = self->cycles[input];
  const size_t item_size = self->pass->item_size;
  size_t index = start / cycle.repeat % cycle.count, skipped = start % cycle.repeat;
  while (count) {
    const size_t some = least(count, (cycle.count - index) * cycle.repeat - skipped);
    const char *from = self->data[input] + index * item_size;
    if (cycle.repeat == 1) memcpy(to, from, some * item_size);
    else mxshim_repeat(self->pass, to, from, cycle.repeat, skipped, some);
    to += some * item_size, count -= some;
    index = skipped = 0;
  }
}

static void write_table(const MXShimOperands *self, int input, const Expansion *table, size_t start,
                        size_t count) {
  const size_t item_size = self->pass->item_size;
  expand(self, input, table->buffer, start, least(table->period, count));
  for (size_t done = table->period; done < count; done *= 2) {
    memcpy(table->buffer + done * item_size, table->buffer, least(done, count - done) * item_size);
  }
}

/* `done` counts the elements since `start`, where the table begins. */
static char *block_of(const MXShimOperands *self, int input, const Expansion *expansion,
                      size_t start, size_t done, size_t count) {
  const size_t item_size = self->pass->item_size;
  if (expansion->is_table) return expansion->buffer + done % expansion->period * item_size;
  const size_t index = (start + done) % expansion->period;
  if (self->cycles[input].repeat == 1 && index + count <= expansion->period) {
    return self->data[input] + index * item_size;
  }
  expand(self, input, expansion->buffer, index, count);
  return expansion->buffer;
}

static bool walk_blocks(const MXShimOperands *self, size_t start, size_t size,
                        MXShimEvaluator *evaluator) {
  const int num_arrays = self->pass->num_inputs + self->pass->num_outputs;
  const size_t item_size = self->pass->item_size, block = MXSHIM_BLOCK_BYTES / item_size;
  Expansion expansions[MXSHIM_MAX_OPERANDS];
  size_t lengths[MXSHIM_MAX_OPERANDS], offsets[MXSHIM_MAX_OPERANDS], bytes = 0;
  for (uint32_t left = self->cyclic; left; left &= left - 1) {
    const int i = __builtin_ctz(left);
    const size_t period = self->cycles[i].count * self->cycles[i].repeat;
    const bool is_table = period * item_size <= SHORT_CYCLE_BYTES && 2 * period <= size;
    expansions[i] = (Expansion){.period = period, .is_table = is_table};
    lengths[i] = least(size, block + (is_table ? period : 0));
    offsets[i] = bytes;
    bytes += (lengths[i] * item_size + MXSHIM_REPEAT_OVERRUN + 63) / 64 * 64;
  }
  _Alignas(64) char room[4096];
  char *memory = bytes <= sizeof room ? room : aligned_alloc(64, bytes);
  if (!memory) return false;
  for (uint32_t left = self->cyclic; left; left &= left - 1) {
    const int i = __builtin_ctz(left);
    expansions[i].buffer = memory + offsets[i];
    if (expansions[i].is_table) write_table(self, i, &expansions[i], start, lengths[i]);
  }
  for (size_t done = 0; done < size; done += block) {
    const size_t count = least(block, size - done);
    char *data[MXSHIM_MAX_OPERANDS];
    for (int i = 0; i < num_arrays; i++) {
      data[i] = self->cyclic >> i & 1 ? block_of(self, i, &expansions[i], start, done, count)
                                      : self->data[i] + (start + done) * item_size;
    }
    mxshim_evaluate(evaluator, data, count);
  }
  if (memory != room) free(memory);
  return true;
}

/* Stores that straddle cache lines are slower, so blocks start where the first output's lines do.
 * With sums, the splits must be the same for every address. */
static size_t elements_to_align(const MXShimOperands *self, size_t start, size_t size) {
  const MXShimPass *pass = self->pass;
  if (pass->num_sums || size * pass->item_size < 8 * MXSHIM_BLOCK_BYTES) return 0;
  const char *output = self->data[pass->num_inputs] + start * pass->item_size;
  return -(uintptr_t)output % 64 / pass->item_size;
}

bool mxshim_walk_operands(void *operands, int worker, size_t start, size_t stop,
                          MXShimEvaluator *evaluator) {
  (void)worker;
  const MXShimOperands *self = operands;
  if (self->cyclic) {
    const size_t head = elements_to_align(self, start, stop - start);
    return (!head || walk_blocks(self, start, head, evaluator)) &&
           walk_blocks(self, start + head, stop - start - head, evaluator);
  }
  char *data[MXSHIM_MAX_OPERANDS];
  for (int i = 0; i < self->pass->num_inputs + self->pass->num_outputs; i++) {
    data[i] = self->data[i] + start * self->pass->item_size;
  }
  mxshim_evaluate(evaluator, data, stop - start);
  return true;
}
