/* Telling whether arrays have changed, which NumPy does not record. This guards against accidents
 * only: any one changed word is certain to show, and more than one all but certain. */
#include "python/ops/ops.h"

#include "simd/spans.h"

typedef uint64_t Words __attribute__((vector_size(32)));
enum { LANES = 8, BLOCK = LANES * sizeof(Words), WORTH_RELEASING_GIL = 1 << 16 };

#define INLINE __attribute__((always_inline)) inline

/* Each step is one-to-one in each argument. This one has no multiplication, which vectors lack. */
static INLINE void mix_block(Words *lanes, const char *block) {
#pragma GCC unroll 8
  for (int i = 0; i < LANES; i++) {
    Words words;
    memcpy(&words, block + i * sizeof words, sizeof words);
    words += lanes[i];
    words ^= words >> 29;
    lanes[i] = words + (words << 11);
  }
}

static INLINE uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

static INLINE uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t size) {
  Words lanes[LANES] = {{size}};
  for (; size >= BLOCK; size -= BLOCK, bytes += BLOCK) mix_block(lanes, bytes);
  char tail[BLOCK] = {0};
  mix_block(lanes, memcpy(tail, bytes, size));
  uint64_t columns[4] = {hash}; /* Four short chains of multiplications overlap. */
#pragma GCC unroll 32
  for (int i = 0; i < 4 * LANES; i++) columns[i % 4] = mix(columns[i % 4], lanes[i / 4][i % 4]);
  return mix(mix(mix(mix(0, columns[0]), columns[1]), columns[2]), columns[3]);
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static uint64_t hash_with_avx2(uint64_t hash, const char *bytes,
                                                               size_t size) {
  return hash_bytes(hash, bytes, size);
}
#endif

static uint64_t hash_chunk(uint64_t hash, const char *bytes, size_t size) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return hash_with_avx2(hash, bytes, size);
#endif
  return hash_bytes(hash, bytes, size);
}

typedef struct {
  const char *bytes;
  size_t size;
  _Atomic uint64_t sum;
} Job;

/* Spans come in any order, so each one's hash depends on its place, and they are added. */
static void hash_span(void *context, size_t begin, size_t end) {
  Job *job = context;
  job->sum += hash_chunk(begin, job->bytes + begin, end - begin);
}

PyObject *fingerprint(PyObject *Py_UNUSED(module), PyObject *const *arrays, Py_ssize_t count) {
  uint64_t hash = 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyArrayObject *array = (PyArrayObject *)arrays[i];
    if (!PyArray_Check(array) || !PyArray_IS_C_CONTIGUOUS(array)) return PyErr_BadArgument(), NULL;
    Job job = {.bytes = PyArray_DATA(array), .size = PyArray_NBYTES(array)};
    if (job.size < WORTH_RELEASING_GIL) {
      hash = hash_chunk(hash, job.bytes, job.size);
      continue;
    }
    Py_BEGIN_ALLOW_THREADS
    mxshim_share_spans(hash_span, &job, job.size, 1);
    Py_END_ALLOW_THREADS
    hash = mix(hash, job.sum);
  }
  return PyLong_FromUnsignedLongLong(hash);
}
