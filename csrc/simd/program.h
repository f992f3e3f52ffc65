/* A compiled kernel, as mxshim/packet/assemble.py writes it and the evaluator reads it.
 *
 * The machine has one register, the running value, which is a few packets wide. An operand is a
 * slot (a block of an input, an output or a temporary), or else ~index of a scalar. */
#ifndef MXSHIM_PACKET_PROGRAM_H_
#define MXSHIM_PACKET_PROGRAM_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* cdef */
#define MXSHIM_MAX_OPERANDS 32
#define MXSHIM_MAX_THREADS 256

enum {
  /* These take the operand `a` from a slot, and each opcode plus 1 takes it from a scalar. _R swaps
   * the sides, and a comparison gives 1 or 0. */
  MXSHIM_OP_LOAD = 0, MXSHIM_OP_ADD = 2, MXSHIM_OP_MULTIPLY = 4,
  MXSHIM_OP_SUBTRACT = 6, MXSHIM_OP_SUBTRACT_R = 8, MXSHIM_OP_DIVIDE = 10, MXSHIM_OP_DIVIDE_R = 12,
  MXSHIM_OP_MINIMUM = 14, MXSHIM_OP_MINIMUM_R = 16,
  MXSHIM_OP_MAXIMUM = 18, MXSHIM_OP_MAXIMUM_R = 20,
  MXSHIM_OP_LESS = 22, MXSHIM_OP_LESS_R = 24,
  MXSHIM_OP_LESS_EQUAL = 26, MXSHIM_OP_LESS_EQUAL_R = 28,
  MXSHIM_OP_EQUAL = 30, MXSHIM_OP_NOT_EQUAL = 32,
  MXSHIM_OP_WHERE = 34, /* keeps the value where slot `b` is nonzero, or else takes `a` */

  /* Two of the above in one dispatch. Each operation still rounds on its own. */
  MXSHIM_OP_MULTIPLY_ADD = 36,      /* value * slot `b` + `a` */
  MXSHIM_OP_MULTIPLY_SUBTRACT = 38, /* value * slot `b` - `a` */
  /* value OUTER (slot `b` INNER `a`) is this, plus 4 * OUTER, plus INNER - ADD. OUTER is one of
   * LOAD to DIVIDE_R, and INNER one of ADD to SUBTRACT_R. */
  MXSHIM_OP_NESTED = 40,

  /* Two steps of Horner's rule, for scalars: (value * slot `b` + `a`) * slot `b` + `to`. Adding 2
   * makes the first a subtraction, and adding 1 the second. */
  MXSHIM_OP_HORNER = 96,

  /* Loads (slot `b` INNER `a`) OUTER `to`. This has INNER - ADD, 8 * (OUTER - ADD), and 8 if `to`
   * is a scalar, added to it. Both are one of ADD to SUBTRACT_R. */
  MXSHIM_OP_LOAD_THREE = 100,

  /* Keeps the value where slot `b` COMPARISON `to` holds, or else takes `a`. This has
   * 2 * (COMPARISON - LESS), and 2 if `to` is a scalar, added to it, for LESS to LESS_EQUAL_R. */
  MXSHIM_OP_WHERE_COMPARED = 164,

  MXSHIM_OP_LOAD_DISTANCE = 180, /* abs(slot `b` - `a`) */

  /* Loads (slot `b` INNER scalar `a`) * slot `b`. This has (INNER - ADD) / 2 added to it. */
  MXSHIM_OP_LOAD_QUADRATIC = 182,

  MXSHIM_OP_NEGATIVE = 186, MXSHIM_OP_ABSOLUTE, MXSHIM_OP_SQUARE, MXSHIM_OP_SQRT,
  MXSHIM_OP_STORE, /* into slot `a` */
  MXSHIM_OP_STORE_AND_END,
  MXSHIM_OP_END,   /* ends a run of the above, which repeats for each chunk of the block */

  /* These work on a whole block. */
  MXSHIM_OP_SUM,  /* adds slot `a` to sum number `b` */
  MXSHIM_OP_STOP,
  MXSHIM_OP_CALL  /* plus a loop's index: slot `to` = loop(a), or loop(a, b) */
};

typedef struct {
  int16_t op, a, b, to;
} MXShimInstruction;

/* One of NumPy's inner loops. */
typedef struct {
  void (*function)(char **operands, const intptr_t *size, const intptr_t *strides, void *data);
  void *data;
  int num_inputs;
} MXShimLoop;

/* Slots are numbered through the inputs, the outputs and the temporaries. */
typedef struct {
  const MXShimInstruction *code; /* NULL if there is nothing to do */
  const MXShimLoop *loops;
  int arch; /* an index into the archs of this kind of processor, with plain as 0 */
  int item_size, num_inputs, num_outputs, num_temporaries, num_sums;
  int accesses[MXSHIM_MAX_OPERANDS]; /* for each array, how often an element is read or written */
  /* For each output, a bit for each input that is still read after that output is written. */
  uint32_t late_reads[MXSHIM_MAX_OPERANDS];
} MXShimPass;

/* Scalars are doubles in one table: the arguments, the constants, what `before` derives from
 * those, the sums of `main`, and what `after` derives from all of them. */
typedef struct {
  MXShimPass before, main, after;
  const double *constants;
  int num_arguments, num_constants, max_threads;
  size_t elements_per_thread; /* fewer elements are not worth waking a thread for */
} MXShimProgram;
/* end cdef */

#endif
