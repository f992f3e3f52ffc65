/* A hash table from a list of words to a Python object, which stays within a budget of bytes. */
#ifndef MXSHIM_PYTHON_OPS_TABLE_H_
#define MXSHIM_PYTHON_OPS_TABLE_H_

#include "python/threads.h"

typedef struct {
  const uint64_t *words;
  size_t length;
  uint64_t hash;
} Key;

/* A table starts as zeros, with a budget. Its owner's lock must be held to use it. */
typedef struct {
  struct Entry **buckets;
  size_t num_buckets, count, hand, offers, size, budget;
} Table;

static inline size_t words_for(size_t num_bytes) { return 1 + (num_bytes + 7) / 8; }

/* Writes `words_for(size)` words, and returns their end. */
static inline uint64_t *put_bytes(uint64_t *words, uint64_t tag, const void *bytes, size_t size) {
  uint64_t *end = words + words_for(size);
  words[0] = size << 8 | tag;
  if (size >= 8) {
    /* The last word overlaps the one before it, so there is no padding to clear. */
    for (size_t i = 0; 8 * i + 8 < size; i++) memcpy(words + 1 + i, (const char *)bytes + 8 * i, 8);
    memcpy(end - 1, (const char *)bytes + size - 8, 8);
  } else if (size) {
    uint64_t word = 0;
    for (size_t i = 0; i < size; i++) word = word << 8 | ((const uint8_t *)bytes)[i];
    words[1] = word;
  }
  return end;
}

/* Sets the key's hash. Gives a new reference, or NULL with no exception. */
PyObject *table_get(Table *table, Key *key);
/* Takes a key that `table_get` has missed. `size` is that of the value. A full table may decline.
 */
bool table_put(Table *table, const Key *key, PyObject *value, size_t size);
int table_traverse(const Table *table, visitproc visit, void *arg);
void table_clear(Table *table);

#endif
