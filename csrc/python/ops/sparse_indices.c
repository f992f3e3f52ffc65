/* Widening and checking a sparse tensor's indices in one pass, where NumPy would take six. */
#include "mxshim/packet.h"
#include "python/ops/sparse.h"
#include "simd/spans.h"

/* A block stays in the L1 cache while the rows that start in it are looked at. */
enum { BLOCK = 2048, LINE_BYTES = 64 };
/* The processor's own prefetching stops at the end of each page. */
enum { PREFETCH_BYTES = 4096 };

typedef struct {
  Indices of;
  const Indices *indptr; /* If this is not NULL, the first index of a row is no fall. */
  int64_t last;          /* the greatest value allowed */
  int32_t least_rise;    /* A smaller step from one value to the next is a fall. */
  int arch;
  bool counts_falls;
  bool is_outside; /* whether a value is out of range */
  uint64_t falls;  /* This is right only if no value is out of range. */
} Scan;

static inline int64_t value_at(const Indices *of, int64_t at) {
  return of->narrow ? of->narrow[at] : of->values[at];
}

static int64_t scan_plain(Scan *scan, int64_t at, int64_t end, bool starts_row) {
  const Scan start = *scan;
  uint64_t earlier = starts_row ? -start.least_rise : value_at(&start.of, at - 1), falls = 0;
  bool is_outside = false;
  for (; at < end; at++) {
    const int64_t value = value_at(&start.of, at);
    is_outside |= (value < 0) | (value > start.last);
    falls += earlier + start.least_rise > (uint64_t)value;
    if (start.of.narrow) start.of.values[at] = value;
    earlier = value;
  }
  scan->is_outside |= is_outside, scan->falls += falls;
  return at;
}

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#if defined(__x86_64__)
#include <immintrin.h>
#define ARCH sse2
#define BYTES 16
#define MAXIMUM(a, b) ((a) ^ (((a) ^ (b)) & ((Unsigned)(a) < (Unsigned)(b))))
#define WIDEN(v) __builtin_convertvector(v, Wide)
#include "python/ops/sparse_scan.inc"
#define ARCH avx2
#define BYTES 32
#define MAXIMUM(a, b) _mm256_max_epu32((__m256i)(a), (__m256i)(b))
#define WIDEN(v) _mm256_cvtepi32_epi64((__m128i)(v))
#include "python/ops/sparse_scan.inc"
#define ARCH avx512
#define BYTES 64
#define MAXIMUM(a, b) _mm512_max_epu32((__m512i)(a), (__m512i)(b))
#define WIDEN(v) _mm512_cvtepi32_epi64((__m256i)(v))
#include "python/ops/sparse_scan.inc"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define ARCH neon
#define BYTES 16
#define MAXIMUM(a, b) vmaxq_u32((uint32x4_t)(a), (uint32x4_t)(b))
#define WIDEN(v) __builtin_convertvector(v, Wide)
#include "python/ops/sparse_scan.inc"
#endif

#define SCAN_OF(arch, ...) scan_##arch,
static int64_t (*const scans[])(Scan *, int64_t, int64_t) = {NULL, MXSHIM_SIMD_ARCHS(SCAN_OF)};

/* An empty row has no first index. Such rows follow no pattern, so signs do the comparing. */
static inline uint64_t starts_with_fall(const int64_t *indices, const int64_t *offset) {
  const int64_t start = offset[0];
  return ((start - offset[1]) & ~((uint64_t)indices[start - 1] - indices[start])) >> 63;
}

/* Discounts the falls that start the rows from `row` on, up to `end`, and gives the next row. */
static int64_t discount_rows(Scan *scan, int64_t row, int64_t end) {
  const int64_t *indices = scan->of.values, *offsets = scan->indptr->values;
  const int64_t rows = scan->indptr->size - 1;
  uint64_t falls = 0;
  for (; row + 4 <= rows && offsets[row + 3] < end; row += 4) {
    const int64_t *four = offsets + row;
    falls += starts_with_fall(indices, four) + starts_with_fall(indices, four + 1) +
             starts_with_fall(indices, four + 2) + starts_with_fall(indices, four + 3);
  }
  for (; row < rows && offsets[row] < end; row++) falls += starts_with_fall(indices, offsets + row);
  scan->falls -= falls;
  return row;
}

static int64_t first_row_after(const Indices *indptr, int64_t at) {
  int64_t low = 0, high = indptr->size - 1;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (indptr->values[middle] > at) high = middle;
    else low = middle + 1;
  }
  return low;
}

typedef struct {
  const Scan *start;
  _Atomic bool is_outside;
  _Atomic uint64_t falls;
} Totals;

/* A span reads no widened value outside itself, as another thread may not have written that yet. */
static void scan_span(void *context, size_t begin, size_t stop) {
  Totals *totals = context;
  Scan scan = *totals->start;
  const int64_t first = begin, size = stop;
  int64_t row = scan.indptr ? first_row_after(scan.indptr, first) : 0;
  const bool starts_row = !first || (row && scan.indptr->values[row - 1] == first);
  const uintptr_t second = (uintptr_t)(scan.of.values + first + 1);
  const int64_t line = first + 1 + -second % LINE_BYTES / sizeof(int64_t);
  int64_t at = scan_plain(&scan, first, Py_MIN(line, size), starts_row);
  do {
    const int64_t end = Py_MIN(at + BLOCK, size);
    if (scan.arch) at = scans[scan.arch](&scan, at, end);
    if (at < end) at = scan_plain(&scan, at, end, false);
    if (scan.indptr) row = discount_rows(&scan, row, end);
  } while (at < size);
  if (scan.is_outside) totals->is_outside = true;
  if (scan.falls) totals->falls += scan.falls;
}

static void scan_all(Scan *scan, int arch) {
  scan->arch = scan->last < 0 || scan->last >= INT32_MAX ? 0 : arch; /* Vectors compare int32. */
  Totals totals = {.start = scan};
  mxshim_share_spans(scan_span, &totals, scan->of.size, sizeof(int64_t));
  scan->is_outside = totals.is_outside, scan->falls = totals.falls;
}

static bool is_indptr(Indices indptr, int64_t size, int arch) {
  Scan scan = {indptr, .last = size, .counts_falls = true};
  scan_all(&scan, arch);
  return !scan.is_outside && !scan.falls && indptr.values[0] == 0 &&
         indptr.values[indptr.size - 1] == size;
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
  Scan scan = {indices, needs_order ? indptr : NULL, .last = bound - 1, .least_rise = 1,
               .counts_falls = needs_order};
  scan_all(&scan, arch);
  if (scan.is_outside) return first_out_of_range(indices, bound);
  return (Verdict){needs_order && scan.falls ? MXSHIM_UNORDERED : MXSHIM_OK, 0};
}
