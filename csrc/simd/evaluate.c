/* Optimizing the interpreters takes minutes once a sanitizer has instrumented them. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#pragma GCC optimize("O0")
#endif

#include "simd/evaluate.h"

#include <stdlib.h>
#include <string.h>

#include "mxshim/packet.h"

/* A chunk is as many packets as the interpreter keeps in registers. A block is several chunks. */
enum { CHUNK_PACKETS = 12, MAX_CHUNK_BYTES = CHUNK_PACKETS * 64 };
enum { BLOCK_BYTES = MXSHIM_BLOCK_BYTES, SUM_LANES = 16 };
_Static_assert(BLOCK_BYTES % MAX_CHUNK_BYTES == 0, "a block must be whole chunks");
/* The gap keeps temporaries out of each other's cache sets. Without it, NumPy's loops would also
 * treat adjacent temporaries as overlapping, and fall back on scalar code. */
enum { TEMPORARY_BYTES = BLOCK_BYTES + 64 };

typedef float Float32;
typedef double Float64;
typedef struct {
  double high[SUM_LANES], low[SUM_LANES];
} Lanes;

#define JOIN_(a, b, c, d) a##b##c##d
#define JOIN(a, b, c, d) JOIN_(a, b, c, d)

/* GCC would reorder a chunk's loads, and often reverses them, which defeats the CPU's prefetcher.
 * An empty statement that claims to need each packet keeps them in order. */
#define IN_ORDER(packet) JOIN(IN_ORDER_, ARCH, , )(packet)
#define IN_ORDER_plain(packet)
#define IN_ORDER_sse2(packet) __asm__ volatile("" : "+v"(packet))
#define IN_ORDER_avx2 IN_ORDER_sse2
#define IN_ORDER_avx512 IN_ORDER_sse2
#define IN_ORDER_neon(packet) __asm__ volatile("" : "+w"(packet))

/* The compiler's vector types have no square root, so each arch names its own. */
#define SQRT_plain_32(v) (P){__builtin_sqrtf((v)[0])}
#define SQRT_plain_64(v) (P){__builtin_sqrt((v)[0])}
#define ARCH plain
#include "simd/both_widths.inc"

#if defined(__x86_64__)
#include <immintrin.h>
#define SQRT_sse2_32 _mm_sqrt_ps
#define SQRT_sse2_64 _mm_sqrt_pd
#define ARCH sse2
#include "simd/both_widths.inc"
#define SQRT_avx2_32 _mm256_sqrt_ps
#define SQRT_avx2_64 _mm256_sqrt_pd
#define ARCH avx2
#include "simd/both_widths.inc"
#define SQRT_avx512_32 _mm512_sqrt_ps
#define SQRT_avx512_64 _mm512_sqrt_pd
#define ARCH avx512
#include "simd/both_widths.inc"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define SQRT_neon_32 vsqrtq_f32
#define SQRT_neon_64 vsqrtq_f64
#define ARCH neon
#include "simd/both_widths.inc"
#endif

typedef struct {
  const MXShimInstruction *(*interpret)(const MXShimInstruction *first, char *const *slots,
                                        const void *scalars, size_t size);
  void (*accumulate)(Lanes *total, const void *block, size_t count);
  void (*repeat)(void *to, const void *from, size_t repeat, size_t skipped, size_t count);
  size_t chunk_bytes;
} Machine;

#define MACHINE(arch, bits)                                                       \
  {interpret_##arch##_##bits, accumulate_##arch##_##bits, repeat_##arch##_##bits, \
   CHUNK_PACKETS * sizeof(mxshim_f##bits##_##arch)}
#define MACHINES(arch, ...) {MACHINE(arch, 32), MACHINE(arch, 64)},
#define NAME_OF(arch, ...) #arch,
#define CPU_HAS(arch, ...) MXSHIM_CPU_HAS_##arch,
static const Machine machines[][2] = {MACHINES(plain, ) MXSHIM_SIMD_ARCHS(MACHINES)};

const char *mxshim_arch_name(int arch) {
  return (const char *[]){"plain", MXSHIM_SIMD_ARCHS(NAME_OF) NULL}[arch];
}

bool mxshim_arch_available(int arch) { return (bool[]){true, MXSHIM_SIMD_ARCHS(CPU_HAS)}[arch]; }

static const Machine *machine_of(const MXShimPass *pass) {
  return &machines[pass->arch][pass->item_size == sizeof(double)];
}

void mxshim_repeat(const MXShimPass *pass, void *to, const void *from, size_t repeat,
                   size_t skipped, size_t count) {
  machine_of(pass)->repeat(to, from, repeat, skipped, count);
}

struct MXShimEvaluator {
  const MXShimPass *pass;
  const Machine *machine;
  bool is_allocated;
  Lanes *sums;
  char *scalars; /* They run downwards from here, so that an operand is its own index. */
  char *padded; /* a chunk for each array, for when it cannot be used where it lies */
  char *slots[];
};

MXShimEvaluator *mxshim_evaluator_new(const MXShimPass *pass, const double *scalars, int count,
                                      MXShimEvaluatorRoom *room) {
  const int num_arrays = pass->num_inputs + pass->num_outputs;
  const int num_slots = num_arrays + pass->num_temporaries;
  const size_t head = sizeof(MXShimEvaluator) + num_slots * sizeof(char *);
  const size_t temporaries = (size_t)pass->num_temporaries * TEMPORARY_BYTES;
  const size_t padded = num_arrays * MAX_CHUNK_BYTES, sums = pass->num_sums * sizeof(Lanes);
  const size_t bytes = head + 64 + temporaries + padded + sums + count * sizeof(double);
  MXShimEvaluator *self = bytes <= sizeof *room ? (void *)room : malloc(bytes);
  if (!self) return NULL;
  char *memory = (char *)self + head;
  memory += -(uintptr_t)memory % 64;
  char *const end = memory + temporaries + padded + sums + count * sizeof(double);
  *self = (MXShimEvaluator){.pass = pass,
                            .machine = machine_of(pass),
                            .is_allocated = bytes > sizeof *room,
                            .padded = memory + temporaries,
                            .sums = memset(memory + temporaries + padded, 0, sums),
                            .scalars = end};
  for (int i = 0; i < pass->num_temporaries; i++) {
    self->slots[num_arrays + i] = memory + i * TEMPORARY_BYTES;
  }
  for (int i = 0; i < count; i++) {
    if (pass->item_size == sizeof(float)) ((float *)self->scalars)[~i] = scalars[i];
    else ((double *)self->scalars)[~i] = scalars[i];
  }
  return self;
}

void mxshim_evaluator_free(MXShimEvaluator *self) {
  if (self->is_allocated) free(self);
}

static void call_loop(const MXShimEvaluator *self, const MXShimInstruction *at, intptr_t count) {
  const MXShimLoop *loop = &self->pass->loops[at->op - MXSHIM_OP_CALL];
  const int item_size = self->pass->item_size;
  char *operands[3];
  intptr_t strides[3];
  for (int i = 0; i <= loop->num_inputs; i++) {
    const int operand = i == loop->num_inputs ? at->to : i ? at->b : at->a;
    operands[i] = operand < 0 ? self->scalars + operand * item_size : self->slots[operand];
    strides[i] = operand < 0 ? 0 : item_size;
  }
  loop->function(operands, &count, strides, loop->data);
}

static void run_block(const MXShimEvaluator *self, size_t size) {
  const size_t count = self->pass->item_size == sizeof(float) ? size / 4 : size / 8;
  for (const MXShimInstruction *at = self->pass->code; at->op != MXSHIM_OP_STOP;) {
    if (at->op < MXSHIM_OP_END) {
      at = self->machine->interpret(at, self->slots, self->scalars, size);
      continue;
    }
    if (at->op == MXSHIM_OP_SUM) {
      self->machine->accumulate(&self->sums[at->b], self->slots[at->a], count);
    } else {
      call_loop(self, at, count);
    }
    at++;
  }
}

/* Runs less than a chunk, on padded copies. */
static void run_remnant(MXShimEvaluator *self, char *const *arrays, size_t offset, size_t size) {
  if (!size) return;
  const int num_inputs = self->pass->num_inputs, num_arrays = num_inputs + self->pass->num_outputs;
  const size_t chunk = self->machine->chunk_bytes;
  const size_t padding = (size <= chunk ? chunk : MAX_CHUNK_BYTES) - size;
  for (int i = 0; i < num_arrays; i++) {
    self->slots[i] = self->padded + i * MAX_CHUNK_BYTES;
    if (i >= num_inputs) continue;
    memcpy(self->slots[i], arrays[i] + offset, size);
    memset(self->slots[i] + size, 0, padding); /* stale denormals would be slow */
  }
  run_block(self, size);
  for (int i = num_inputs; i < num_arrays; i++) memcpy(arrays[i] + offset, self->slots[i], size);
}

/* Packets that straddle cache lines are slower. This gives the bytes to skip so that the fewest
 * accesses do. */
static size_t bytes_to_align(const MXShimEvaluator *self, char *const *arrays, int num_arrays) {
  const size_t mask = self->machine->chunk_bytes / CHUNK_PACKETS - 1;
  int votes[64 / sizeof(float)] = {0}, best = 0;
  for (int i = 0; i < num_arrays; i++) {
    const int skipped = (-(uintptr_t)arrays[i] & mask) / sizeof(float);
    const int weight = i < self->pass->num_inputs ? 1 : 2; /* A split store costs more. */
    if ((votes[skipped] += weight * self->pass->accesses[i]) > votes[best]) best = skipped;
  }
  return best * sizeof(float);
}

/* Gives a bit for each output that would overwrite an input before the last read of that input. */
static uint32_t outputs_to_stage(const MXShimPass *pass, char *const *arrays) {
  uint32_t staged = 0;
  for (int i = 0, slot = pass->num_inputs; i < pass->num_outputs; i++, slot++) {
    for (uint32_t late = pass->late_reads[i]; late; late &= late - 1) {
      if (arrays[__builtin_ctz(late)] == arrays[slot]) staged |= 1u << slot;
    }
  }
  return staged;
}

static void run_chunks(MXShimEvaluator *self, char *const *arrays, size_t offset, size_t stop) {
  const MXShimPass *pass = self->pass;
  const uint32_t staged = outputs_to_stage(pass, arrays);
  const bool needs_blocks = pass->num_temporaries || pass->num_sums;
  const size_t block = staged ? MAX_CHUNK_BYTES : needs_blocks ? BLOCK_BYTES : stop - offset;
  for (; offset < stop; offset += block) {
    const size_t size = stop - offset < block ? stop - offset : block;
    for (int i = 0; i < pass->num_inputs + pass->num_outputs; i++) {
      self->slots[i] = staged >> i & 1 ? self->padded + i * MAX_CHUNK_BYTES : arrays[i] + offset;
    }
    run_block(self, size);
    for (uint32_t left = staged; left; left &= left - 1) {
      memcpy(arrays[__builtin_ctz(left)] + offset, self->slots[__builtin_ctz(left)], size);
    }
  }
}

void mxshim_evaluate(MXShimEvaluator *self, char *const *arrays, size_t count) {
  const MXShimPass *pass = self->pass;
  const size_t size = count * pass->item_size;
  /* With sums, the splits must be the same for every address and every arch. */
  const size_t unit = pass->num_sums ? MAX_CHUNK_BYTES : self->machine->chunk_bytes;
  if (size < unit) return run_remnant(self, arrays, 0, size);
  const bool aligning = size >= 4 * BLOCK_BYTES && !pass->num_sums;
  const size_t start =
      aligning ? bytes_to_align(self, arrays, pass->num_inputs + pass->num_outputs) : 0;
  const size_t stop = size - (size - start) % unit;
  run_remnant(self, arrays, 0, start);
  run_chunks(self, arrays, start, stop);
  run_remnant(self, arrays, stop, size - stop);
}

void mxshim_evaluator_take_sums(MXShimEvaluator *self, MXShimSum *sums) {
  for (int i = 0; i < self->pass->num_sums; i++) {
    Lanes *lanes = &self->sums[i];
    for (int half = SUM_LANES / 2; half; half /= 2) {
      for (int lane = 0; lane < half; lane++) {
        MXSHIM_ADD_EXACTLY(lanes->high[lane], lanes->low[lane], lanes->high[lane + half]);
        lanes->low[lane] += lanes->low[lane + half];
      }
    }
    sums[i] = (MXShimSum){lanes->high[0], lanes->low[0]};
    *lanes = (Lanes){0};
  }
}
