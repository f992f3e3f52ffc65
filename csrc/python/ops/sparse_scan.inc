/* The inner loop of sparse_indices.c, for the vectors of one ARCH, which have LANES indices. */
#define FOR_ARCH(name) JOIN(name, ARCH)

/* Subtraction does the comparing, as every processor has that for vectors of int64. */
FOR_ARCH(MXSHIM_TARGET_) __attribute__((always_inline))
static inline int64_t FOR_ARCH(loop_)(Scan *scan, int64_t at, int64_t end, bool widens,
                                      bool counts_falls) {
  typedef uint64_t Wide __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
  typedef int32_t Narrow __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
  int64_t *const values = scan->of.values;
  const int32_t *const narrow = scan->of.narrow;
  const uint64_t last = scan->last, least_rise = scan->least_rise;
  Wide outside = {0}, falls = {0};
#define LOAD(i) \
  (widens ? (Wide)WIDEN(*(const Narrow *)(narrow + (i))) : *(const Wide *)(values + (i)))
#pragma GCC unroll 4
  for (; at + LANES <= end; at += LANES) {
    const Wide these = LOAD(at);
    outside |= these | (last - these);
    if (counts_falls) falls += (these - LOAD(at - 1) - least_rise) >> 63;
    if (widens) *(Wide *)(values + at) = these;
  }
#undef LOAD
  for (int lane = 0; lane < LANES; lane++) {
    scan->outside |= outside[lane], scan->falls += falls[lane];
  }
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
#undef LANES
#undef WIDEN
