/* Telling whether arrays have changed, which NumPy does not record. This guards against accidents
 * only: any one changed word is certain to show, and more than one all but certain. */
#include "python/ops/ops.h"

typedef uint64_t Pair __attribute__((vector_size(16)));
enum { LANES = 8, BLOCK = LANES * sizeof(Pair), WORTH_RELEASING_GIL = 1 << 16 };

/* Each step is one-to-one in each argument. This one has no multiplication, which vectors lack. */
static inline void mix_block(Pair *lanes, const char *block) {
#pragma GCC unroll 8
  for (int i = 0; i < LANES; i++) {
    Pair words;
    memcpy(&words, block + i * sizeof words, sizeof words);
    words += lanes[i];
    words ^= words >> 29;
    lanes[i] = words + (words << 11);
  }
}

static inline uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

static uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t size) {
  Pair lanes[LANES] = {{size}};
  for (; size >= BLOCK; size -= BLOCK, bytes += BLOCK) mix_block(lanes, bytes);
  char tail[BLOCK] = {0};
  mix_block(lanes, memcpy(tail, bytes, size));
#pragma GCC unroll 8
  for (int i = 0; i < LANES; i++) hash = mix(mix(hash, lanes[i][0]), lanes[i][1]);
  return hash;
}

PyObject *fingerprint(PyObject *Py_UNUSED(module), PyObject *const *arrays, Py_ssize_t count) {
  uint64_t hash = 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyArrayObject *array = (PyArrayObject *)arrays[i];
    if (!PyArray_Check(array) || !PyArray_IS_C_CONTIGUOUS(array)) return PyErr_BadArgument(), NULL;
    const size_t size = PyArray_NBYTES(array);
    PyThreadState *thread = size >= WORTH_RELEASING_GIL ? PyEval_SaveThread() : NULL;
    hash = hash_bytes(hash, PyArray_DATA(array), size);
    if (thread) PyEval_RestoreThread(thread);
  }
  return PyLong_FromUnsignedLongLong(hash);
}
