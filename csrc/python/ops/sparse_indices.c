/* Widening and checking a sparse tensor's indices in one pass, where NumPy would take six. */
#include "mxshim/packet.h"
#include "python/ops/sparse.h"

/* A block stays in the L1 cache while the rows that start in it are looked at. */
enum { BLOCK = 2048, LINE_BYTES = 64 };

typedef struct {
  Indices of;
  uint64_t last, least_rise; /* the greatest value allowed, and the least step to the next */
  bool counts_falls;
  uint64_t outside; /* Its top bit is set if a value is out of range. */
  uint64_t falls;   /* the steps that are too small, which is right only if none is out of range */
} Scan;

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#define ARCH plain
#define LANES 1
#define WIDEN(v) __builtin_convertvector(v, Wide)
#include "python/ops/sparse_scan.inc"

#if defined(__x86_64__)
#include <immintrin.h>
#define ARCH sse2
#define LANES 2
#define WIDEN(v) __builtin_convertvector(v, Wide)
#include "python/ops/sparse_scan.inc"
/* GCC would widen each half of these apart. */
#define ARCH avx2
#define LANES 4
#define WIDEN(v) _mm256_cvtepi32_epi64((__m128i)(v))
#include "python/ops/sparse_scan.inc"
#define ARCH avx512
#define LANES 8
#define WIDEN(v) _mm512_cvtepi32_epi64((__m256i)(v))
#include "python/ops/sparse_scan.inc"
#elif defined(__aarch64__)
#define ARCH neon
#define LANES 2
#define WIDEN(v) __builtin_convertvector(v, Wide)
#include "python/ops/sparse_scan.inc"
#endif

#define SCAN_OF(arch, ...) scan_##arch,
static int64_t (*const scans[])(Scan *, int64_t, int64_t) = {scan_plain,
                                                             MXSHIM_SIMD_ARCHS(SCAN_OF)};

/* Takes the values before the first whole cache line, and gives where that starts. */
static int64_t scan_head(Scan *scan) {
  const Indices of = scan->of;
  if (!of.size) return 0;
  if (of.narrow) of.values[0] = of.narrow[0];
  scan->outside = of.values[0] | (scan->last - of.values[0]);
  const int64_t line = 1 + (-(uintptr_t)(of.values + 1) % LINE_BYTES) / sizeof *of.values;
  return scan_plain(scan, 1, Py_MIN(line, of.size));
}

static void scan_span(Scan *scan, int64_t at, int64_t end, int arch) {
  scan_plain(scan, scans[arch](scan, at, end), end);
}

static bool is_indptr(Indices indptr, int64_t size, int arch) {
  Scan scan = {indptr, .last = size, .counts_falls = true};
  scan_span(&scan, scan_head(&scan), indptr.size, arch);
  return !(scan.outside >> 63) && !scan.falls && indptr.values[0] == 0 &&
         indptr.values[indptr.size - 1] == size;
}

/* Counts the falls at the starts of the rows from `*next` on that start before `end`. An empty row
 * has no first index, and is discounted without a branch, as such rows follow no pattern. */
static uint64_t falls_between_rows(const int64_t *indices, const Indices *indptr, int64_t *next,
                                   int64_t end) {
  const int64_t *offsets = indptr->values, rows = indptr->size - 1;
  uint64_t falls = 0;
  int64_t row = *next;
  for (int64_t start = offsets[row], stop; row < rows && (uint64_t)start - 1 < (uint64_t)end - 1;
       row++, start = stop) {
    stop = offsets[row + 1];
    falls += (start < stop) & (indices[start] <= indices[start - 1]);
  }
  *next = row;
  return falls;
}

MXSHIM_COLD static Verdict first_out_of_range(Indices indices, uint64_t bound) {
  int64_t at = 0;
  while (at + 1 < indices.size && (uint64_t)indices.values[at] < bound) at++;
  return (Verdict){MXSHIM_INDEX_OUT_OF_RANGE, indices.values[at]};
}

/* The indices are in order if each one that fails to rise is the first of its row. */
Verdict check_indices(Indices indices, const Indices *indptr, int64_t bound, bool needs_order,
                      int arch) {
  if (indptr && !is_indptr(*indptr, indices.size, arch)) {
    return (Verdict){MXSHIM_BAD_INDPTR, indices.size};
  }
  Scan scan = {indices, .last = bound - 1, .least_rise = 1, .counts_falls = needs_order};
  const bool visits_rows = indptr && needs_order;
  int64_t at = scan_head(&scan), row = 0;
  while (visits_rows && row + 1 < indptr->size && !indptr->values[row]) row++;
  do {
    const int64_t end = visits_rows ? Py_MIN(at + BLOCK, indices.size) : indices.size;
    scan_span(&scan, at, end, arch);
    if (visits_rows && end) scan.falls -= falls_between_rows(indices.values, indptr, &row, end);
    at = end;
  } while (at < indices.size);
  if (scan.outside >> 63) return first_out_of_range(indices, bound);
  return (Verdict){needs_order && scan.falls ? MXSHIM_UNORDERED : MXSHIM_OK, 0};
}
