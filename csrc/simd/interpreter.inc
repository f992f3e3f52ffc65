/* The evaluator's inner loops, for one packet type. evaluate.c includes this once for each,
 * with ARCH and BITS defined. */
#define P JOIN(mxshim_f, BITS, _, ARCH)
#define T JOIN(Float, BITS, , )
#define TARGET JOIN(MXSHIM_TARGET_, ARCH, , )
#define FILL JOIN(P, _fill, , )

/* Runs the instructions up to an END over `size` bytes of each slot, rounded up to whole chunks,
 * and returns the next one. The running value stays in registers throughout. */
static TARGET const MXShimInstruction *JOIN(interpret_, ARCH, _, BITS)(
    const MXShimInstruction *first, char *const *slots, const void *scalars, size_t size) {
  typedef JOIN(P, _unaligned_, , ) Unaligned;
  typedef __typeof__((P){0} < (P){0}) Mask;
#define BOTH(NAME) [MXSHIM_OP_##NAME] = &&NAME, &&NAME##_SCALAR
#define ONE(NAME) [MXSHIM_OP_##NAME] = &&NAME
#define INNERS(X, OUTER) X(OUTER, ADD) X(OUTER, MULTIPLY) X(OUTER, SUBTRACT) X(OUTER, SUBTRACT_R)
#define OUTERS(X, with)                                                   \
  X(with, LOAD) X(with, ADD) X(with, MULTIPLY) X(with, SUBTRACT) X(with, SUBTRACT_R) \
  X(with, DIVIDE) X(with, DIVIDE_R)
#define NESTED_LABELS(OUTER, INNER)                                                   \
  [MXSHIM_OP_NESTED + 4 * MXSHIM_OP_##OUTER + MXSHIM_OP_##INNER - MXSHIM_OP_ADD] =    \
      &&OUTER##_OF_##INNER, &&OUTER##_OF_##INNER##_SCALAR,
#define EVERY_THREE(X) \
  INNERS(X, ADD) INNERS(X, MULTIPLY) INNERS(X, SUBTRACT) INNERS(X, SUBTRACT_R)
#define COMPARISONS(X) X(LESS) X(LESS_R) X(LESS_EQUAL) X(LESS_EQUAL_R)
#define FOUR_LABELS(index, gap, NAME)   \
  [index] = &&NAME, &&NAME##_SCALAR,    \
  [index + gap] = &&NAME##_BY_SCALAR, &&NAME##_BY_SCALAR_SCALAR,
#define THREE_LABELS(OUTER, INNER)                                                           \
  FOUR_LABELS(MXSHIM_OP_LOAD_THREE + 8 * (MXSHIM_OP_##OUTER - MXSHIM_OP_ADD) +               \
                  MXSHIM_OP_##INNER - MXSHIM_OP_ADD, 8, INNER##_THEN_##OUTER)
#define WHERE_LABELS(TEST) \
  FOUR_LABELS(MXSHIM_OP_WHERE_COMPARED + 2 * (MXSHIM_OP_##TEST - MXSHIM_OP_LESS), 2, WHERE_##TEST)
#define QUADRATIC_LABEL(unused, INNER) \
  [MXSHIM_OP_LOAD_QUADRATIC + (MXSHIM_OP_##INNER - MXSHIM_OP_ADD) / 2] = &&QUADRATIC_##INNER,
  static const void *const handlers[] = {
      BOTH(LOAD), BOTH(ADD), BOTH(MULTIPLY), BOTH(SUBTRACT), BOTH(SUBTRACT_R), BOTH(DIVIDE),
      BOTH(DIVIDE_R), BOTH(MINIMUM), BOTH(MINIMUM_R), BOTH(MAXIMUM), BOTH(MAXIMUM_R), BOTH(LESS),
      BOTH(LESS_R), BOTH(LESS_EQUAL), BOTH(LESS_EQUAL_R), BOTH(EQUAL), BOTH(NOT_EQUAL), BOTH(WHERE),
      BOTH(MULTIPLY_ADD), BOTH(MULTIPLY_SUBTRACT), OUTERS(INNERS, NESTED_LABELS)
      ONE(HORNER), &&HORNER_1, &&HORNER_2, &&HORNER_3,
      EVERY_THREE(THREE_LABELS) COMPARISONS(WHERE_LABELS) BOTH(LOAD_DISTANCE),
      INNERS(QUADRATIC_LABEL, ) ONE(NEGATIVE), ONE(ABSOLUTE), ONE(SQUARE), ONE(SQRT),
      ONE(STORE), ONE(STORE_AND_END), ONE(END)};
  P value[CHUNK_PACKETS] = {0};
  const MXShimInstruction *at = first;
  size_t offset = 0;
  goto *handlers[at->op];

/* An address in one register makes shorter instructions than a base and an index do. The empty
 * statement stops the compiler from splitting it again. */
#define SLOT(field)                                   \
  ({                                                  \
    char *address = slots[at->field] + offset;        \
    __asm__("" : "+r"(address));                      \
    (Unaligned *)address;                             \
  })
#define SCALAR(field) FILL(((const T *)scalars)[at->field])
#define EACH(statement)                                                 \
  _Pragma("GCC unroll 16") for (int i = 0; i < CHUNK_PACKETS; i++) {    \
    __attribute__((unused)) const P v = value[i];                       \
    statement;                                                          \
    IN_ORDER(value[i]);                                                 \
  }
#define NEXT goto *handlers[(++at)->op];
#define WITH_PREPARED(NAME, prepare, result)                            \
  NAME: {                                                               \
    __attribute__((unused)) const Unaligned *b = SLOT(b);               \
    const Unaligned *operand = SLOT(a);                                 \
    prepare;                                                            \
    EACH(const P a = operand[i]; value[i] = (result)) NEXT              \
  }                                                                     \
  NAME##_SCALAR: {                                                      \
    __attribute__((unused)) const Unaligned *b = SLOT(b);               \
    const P a = SCALAR(a);                                              \
    prepare;                                                            \
    EACH(value[i] = (result)) NEXT                                      \
  }
#define WITH_OPERAND(NAME, result) WITH_PREPARED(NAME, , result)
/* `result` is a macro, which is given the operand `to` after its other arguments. */
#define WITH_TWO_OPERANDS(NAME, result, ...)                                      \
  WITH_PREPARED(NAME, const Unaligned *c = SLOT(to), result(__VA_ARGS__, c[i]))   \
  WITH_PREPARED(NAME##_BY_SCALAR, const P c = SCALAR(to), result(__VA_ARGS__, c))
#define TWO_STEPS(NAME, first, second)                                  \
  NAME: {                                                               \
    const Unaligned *b = SLOT(b);                                       \
    const P a = SCALAR(a), c = SCALAR(to);                              \
    EACH(P x = b[i]; IN_ORDER(x); value[i] = (v * x first a) * x second c) NEXT \
  }
#define QUADRATIC(unused, INNER)                                        \
  QUADRATIC_##INNER: {                                                  \
    const Unaligned *b = SLOT(b);                                       \
    const P a = SCALAR(a);                                              \
    EACH(P x = b[i]; IN_ORDER(x); value[i] = DO_##INNER(x, a) * x) NEXT \
  }
#define DO_LOAD(x, y) (y)
#define DO_ADD(x, y) (x + y)
#define DO_MULTIPLY(x, y) (x * y)
#define DO_SUBTRACT(x, y) (x - y)
#define DO_SUBTRACT_R(x, y) (y - x)
#define DO_DIVIDE(x, y) (x / y)
#define DO_DIVIDE_R(x, y) (y / x)
#define DO_LESS(x, y) (x < y)
#define DO_LESS_R(x, y) (y < x)
#define DO_LESS_EQUAL(x, y) (x <= y)
#define DO_LESS_EQUAL_R(x, y) (y <= x)
#define DO_THREE(OUTER, INNER, c) DO_##OUTER(DO_##INNER(b[i], a), c)
#define DO_WHERE(TEST, c) SELECT(DO_##TEST(b[i], c), v, a)
#define THREE(OUTER, INNER) WITH_TWO_OPERANDS(INNER##_THEN_##OUTER, DO_THREE, OUTER, INNER)
#define WHERE_COMPARED(TEST) WITH_TWO_OPERANDS(WHERE_##TEST, DO_WHERE, TEST)
#define COMPARED(NAME) WITH_OPERAND(NAME, ONE_IF(DO_##NAME(v, a)))
#define MAGNITUDE(x) (P)((Mask)(x) & ~(Mask)FILL(-0.0))
#define SIMPLE(unused, NAME) WITH_OPERAND(NAME, DO_##NAME(v, a))
#define NESTED(OUTER, INNER) WITH_OPERAND(OUTER##_OF_##INNER, DO_##OUTER(v, DO_##INNER(b[i], a)))
#define SELECT(mask, yes, no) (P)(((Mask)(yes) & (mask)) | ((Mask)(no) & ~(mask)))
#define ONE_IF(mask) (P)((Mask)FILL(1) & (mask))
/* As in NumPy, a NaN on either side is the result, and of two equals (0 and -0) the second is. */
#define FIRST_IF(x, beats, y) SELECT((x beats y) | (x != x), x, y)

  OUTERS(SIMPLE, )
  OUTERS(INNERS, NESTED)
  WITH_OPERAND(MINIMUM, FIRST_IF(v, <, a))
  WITH_OPERAND(MINIMUM_R, FIRST_IF(a, <, v))
  WITH_OPERAND(MAXIMUM, FIRST_IF(v, >, a))
  WITH_OPERAND(MAXIMUM_R, FIRST_IF(a, >, v))
  COMPARISONS(COMPARED)
  WITH_OPERAND(EQUAL, ONE_IF(v == a))
  WITH_OPERAND(NOT_EQUAL, ONE_IF(v != a))
  WITH_OPERAND(WHERE, SELECT(b[i] != FILL(0), v, a))
  COMPARISONS(WHERE_COMPARED)
  EVERY_THREE(THREE)
  INNERS(QUADRATIC, )
  WITH_OPERAND(LOAD_DISTANCE, MAGNITUDE(b[i] - a))
  WITH_OPERAND(MULTIPLY_ADD, v * b[i] + a)
  WITH_OPERAND(MULTIPLY_SUBTRACT, v * b[i] - a)
  TWO_STEPS(HORNER, +, +)
  TWO_STEPS(HORNER_1, +, -)
  TWO_STEPS(HORNER_2, -, +)
  TWO_STEPS(HORNER_3, -, -)
NEGATIVE:
  EACH(value[i] = -v) NEXT
ABSOLUTE:
  EACH(value[i] = MAGNITUDE(v)) NEXT
SQUARE:
  EACH(value[i] = v * v) NEXT
SQRT:
  EACH(value[i] = JOIN(SQRT_, ARCH, _, BITS)(v)) NEXT
STORE: {
  Unaligned *to = SLOT(a);
  EACH(to[i] = v) NEXT
}
STORE_AND_END: {
  Unaligned *to = SLOT(a);
  EACH(to[i] = v)
}
END:
  offset += sizeof value;
  if (offset >= size) return at + 1;
  goto *handlers[(at = first)->op];
}

/* Element i always goes to lane i % SUM_LANES, so every arch adds in the same order. Floats are
 * summed as doubles, which is precise enough. Doubles need a compensated sum. */
static TARGET void JOIN(accumulate_, ARCH, _, BITS)(Lanes *total, const void *block, size_t count) {
  typedef JOIN(mxshim_f64_, ARCH, , ) Wide;
  enum { WIDTH = sizeof(Wide) / sizeof(double), PACKETS = SUM_LANES / WIDTH };
  const T *terms = block;
  Wide *const saved_high = (Wide *)total->high, *const saved_low = (Wide *)total->low;
  Wide high[PACKETS], low[PACKETS];
#define EACH_PACKET _Pragma("GCC unroll 16") for (int i = 0; i < PACKETS; i++)
  EACH_PACKET high[i] = saved_high[i], low[i] = saved_low[i];
  for (; count >= SUM_LANES; count -= SUM_LANES, terms += SUM_LANES) {
    EACH_PACKET {
      Wide term;
      _Pragma("GCC unroll 8") for (int j = 0; j < WIDTH; j++) term[j] = terms[i * WIDTH + j];
      if (BITS == 32) high[i] += term;
      else MXSHIM_ADD_EXACTLY(high[i], low[i], term);
    }
  }
  EACH_PACKET saved_high[i] = high[i], saved_low[i] = low[i];
  for (size_t i = 0; i < count; i++) MXSHIM_ADD_EXACTLY(total->high[i], total->low[i], terms[i]);
}

/* Each run is written in whole packets, and the next run overwrites the excess. */
static TARGET void JOIN(repeat_, ARCH, _, BITS)(void *output, const void *input, size_t repeat,
                                                size_t skipped, size_t count) {
  enum { WIDTH = sizeof(P) / sizeof(T) };
  const T *from = input;
  T *to = output, *const end = to + count;
  for (size_t run = repeat - skipped; to < end; to += run, run = repeat) {
    const P value = FILL(*from++);
    if (run > (size_t)(end - to)) run = end - to;
    JOIN(P, _store_unaligned, , )(to, value);
    P *packet = (P *)((uintptr_t)to & -sizeof(P)) + 1;
    _Pragma("GCC unroll 4") for (; (T *)packet < to + run; packet++) *packet = value;
    if (repeat > WIDTH) continue;
    _Pragma("GCC unroll 4") for (to += run; to < end; to += repeat) {
      JOIN(P, _store_unaligned, , )(to, FILL(*from++));
    }
    return;
  }
}

#undef BITS
