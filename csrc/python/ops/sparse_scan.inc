/* The inner loop of sparse_indices.c, for the vectors of one ARCH, which have BYTES bytes.
 *
 * Either width of index is read as words of 32 bits, as vectors have a cheap maximum only for
 * those. The high word of an int64 must be zero, and so it never counts as a fall. */
#define FOR_ARCH(name) JOIN(name, ARCH)

FOR_ARCH(MXSHIM_TARGET_) __attribute__((always_inline))
static inline int64_t FOR_ARCH(loop_)(Scan *scan, int64_t at, int64_t end, bool widens,
                                      bool counts_falls) {
  typedef int32_t Words __attribute__((vector_size(BYTES), aligned(4), may_alias));
  typedef uint32_t Unsigned __attribute__((vector_size(BYTES)));
  typedef int32_t Half __attribute__((vector_size(BYTES / 2), aligned(4), may_alias));
  typedef int64_t Wide __attribute__((vector_size(BYTES), aligned(8), may_alias));
  const int step = widens ? 1 : 2, lanes = BYTES / 4 / step;
  int64_t *const values = scan->of.values;
  const int32_t *const words = widens ? scan->of.narrow : (const int32_t *)values;
  const Words low_words = (Words)((Wide){0} + (widens ? -1 : (int64_t)UINT32_MAX));
  const Unsigned least_rise = (Unsigned)(low_words & scan->least_rise);
  Words greatest = {0}, falls = {0};
#define TAKE(from)                                                \
  do {                                                            \
    const int32_t *const here = words + step * (from);            \
    const Words these = *(const Words *)here;                     \
    greatest = (Words)MAXIMUM(greatest, these);                   \
    if (counts_falls) {                                           \
      const Words earlier = *(const Words *)(here - step);        \
      falls -= (Words)((Unsigned)earlier + least_rise) > these;   \
    }                                                             \
    if (widens) {                                                 \
      Wide *const wide = (Wide *)(values + (from));               \
      wide[0] = (Wide)WIDEN(*(const Half *)here);                 \
      wide[1] = (Wide)WIDEN(*(const Half *)(here + lanes / 2));   \
    }                                                             \
  } while (0)
  /* GCC drops its pragma for unrolling under link-time optimization. */
  for (; at + 4 * lanes <= end; at += 4 * lanes) {
    const uintptr_t ahead = (uintptr_t)(words + step * at) + PREFETCH_BYTES;
    for (int i = 0; i < 4 * BYTES; i += LINE_BYTES) __builtin_prefetch((void *)(ahead + i));
    TAKE(at);
    TAKE(at + lanes);
    TAKE(at + 2 * lanes);
    TAKE(at + 3 * lanes);
  }
  for (; at + lanes <= end; at += lanes) TAKE(at);
#undef TAKE
  const Words limit = low_words & (int32_t)scan->last;
  const Wide excess = (Wide)((Words)MAXIMUM(greatest, limit) ^ limit);
  uint64_t any_excess = 0, both_sums = 0; /* A block is too short for a sum to leave its half. */
  for (int i = 0; i < BYTES / 8; i++) any_excess |= excess[i], both_sums += ((Wide)falls)[i];
  scan->is_outside |= any_excess != 0;
  scan->falls += (uint32_t)both_sums + (both_sums >> 32);
  return at;
}

/* Takes whole vectors from `at`, which is at least 1, and gives where it stopped. */
FOR_ARCH(MXSHIM_TARGET_) static int64_t FOR_ARCH(scan_)(Scan *scan, int64_t at, int64_t end) {
  return scan->of.narrow      ? FOR_ARCH(loop_)(scan, at, end, true, true)
         : scan->counts_falls ? FOR_ARCH(loop_)(scan, at, end, false, true)
                              : FOR_ARCH(loop_)(scan, at, end, false, false);
}

#undef FOR_ARCH
#undef ARCH
#undef BYTES
#undef MAXIMUM
#undef WIDEN
