/* Reference counts for functions, arrays and extension values. The last release frees an owner. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "packed/runtime.h"

static struct {
  const char *name;
  MXShimDestroy destroy;
} types[MXSHIM_END_EXTENSION];

void mxshim_define_type(int code, const char *name, MXShimDestroy destroy) {
  types[code].name = name;
  types[code].destroy = destroy;
}

const char *mxshim_type_name(int code) {
  return code >= 0 && code < MXSHIM_END_EXTENSION && types[code].name ? types[code].name
                                                                      : "of an unknown type";
}

static void keep(void *self) { (void)self; }

static void *share(int kind, size_t size, void *self, MXShimDestroy destroy) {
  if (!destroy) destroy = keep;
  MXShimShared *shared = malloc(sizeof *shared + size);
  MXShimOwner *owner = shared ? mxshim_owner_of_kind(kind, self, destroy) : NULL;
  if (!owner) {
    free(shared);
    destroy(self);
    return mxshim_fail(MXSHIM_NO_MEMORY, NULL), NULL;
  }
  *shared = (MXShimShared){1, self, destroy, owner};
  return shared + 1;
}

MXShimFunction *mxshim_new_function(MXShimPackedCall call, void *self, MXShimDestroy destroy) {
  MXShimFunction *function = share(MXSHIM_KIND_FUNCTION, sizeof *function, self, destroy);
  if (function) *function = (MXShimFunction){call, self};
  return function;
}

MXShimArray *mxshim_new_array(const DLTensor *tensor, void *self, MXShimDestroy destroy) {
  const size_t axes = tensor->ndim * sizeof(int64_t);
  MXShimArray *array = share(MXSHIM_KIND_ARRAY, sizeof *array + 2 * axes, self, destroy);
  if (!array) return NULL;
  *array = (MXShimArray){.tensor = *tensor};
  if (axes) array->tensor.shape = memcpy(array + 1, tensor->shape, axes);
  char *after_shape = (char *)(array + 1) + axes;
  if (tensor->strides) array->tensor.strides = memcpy(after_shape, tensor->strides, axes);
  return array;
}

void mxshim_release_shared(void *body) {
  MXShimShared *shared = MXSHIM_SHARED(body);
  if (__atomic_sub_fetch(&shared->references, 1, __ATOMIC_ACQ_REL)) return;
  if (shared->owner) mxshim_owner_free(shared->owner);
  else shared->destroy(shared->self);
  free(shared);
}

/* An extension value travels as a bare pointer, so its count is kept in a tree, by address. A value
 * made in C that is not in the tree has one reference, which its creator holds. */
typedef struct {
  void *value;
  int code;
  long references;
  MXShimOwner *owner;
} Extension;

static void *extensions;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static int by_address(const void *first, const void *second) {
  const uintptr_t a = *(const uintptr_t *)first, b = *(const uintptr_t *)second;
  return (a > b) - (a < b);
}

static Extension *find(void *value) {
  Extension **found = tfind(&value, &extensions, by_address);
  return found ? *found : NULL;
}

/* Adds `more` references to the value's entry and returns 0, or makes an entry with `initial`
 * references and returns 1. Returns -1 if a new entry has no memory or no destructor. */
static int count_extension(void *value, int code, MXShimDestroy destroy, long initial, long more) {
  lock();
  Extension *entry = find(value);
  int made = 0;
  if (entry) {
    entry->references += more;
  } else if (destroy && (entry = malloc(sizeof *entry))) {
    *entry = (Extension){value, code, initial, NULL};
    if (tsearch(entry, &extensions, by_address)) {
      entry->owner = mxshim_owner_of_kind(MXSHIM_KIND_EXTENSION, value, destroy);
      if (!entry->owner) tdelete(entry, &extensions, by_address);
    }
    made = entry->owner ? 1 : -1;
    if (!entry->owner) free(entry);
  } else {
    made = -1;
  }
  unlock();
  return made;
}

int mxshim_extension_share(void *value, int code, MXShimDestroy destroy) {
  return count_extension(value, code, destroy, 1, 1);
}

int mxshim_extension_adopt(void *value, int code) {
  const bool counted = count_extension(value, code, types[code].destroy, 1, 0) >= 0;
  return counted ? MXSHIM_OK : mxshim_fail(MXSHIM_NO_MEMORY, NULL);
}

int mxshim_extension_code(void *value) {
  lock();
  const Extension *entry = find(value);
  const int code = entry ? entry->code : 0;
  unlock();
  return code;
}

static void release_extension(void *value, MXShimDestroy if_uncounted) {
  lock();
  Extension *entry = find(value);
  const bool last = entry && --entry->references == 0;
  if (last) tdelete(entry, &extensions, by_address);
  unlock();
  if (!entry && if_uncounted) if_uncounted(value);
  if (!last) return;
  mxshim_owner_free(entry->owner);
  free(entry);
}

void mxshim_release_extension(void *value) { release_extension(value, NULL); }

static bool is_extension(int code) {
  return code >= MXSHIM_FIRST_EXTENSION && code < MXSHIM_END_EXTENSION;
}

void mxshim_retain(void *handle, int code) {
  if (handle && (code == MXSHIM_FUNCTION || code == MXSHIM_ARRAY)) {
    __atomic_add_fetch(&MXSHIM_SHARED(handle)->references, 1, __ATOMIC_RELAXED);
  } else if (handle && is_extension(code)) {
    count_extension(handle, code, types[code].destroy, 2, 1);
  }
}

void mxshim_release(void *handle, int code) {
  if (handle && (code == MXSHIM_FUNCTION || code == MXSHIM_ARRAY)) mxshim_release_shared(handle);
  else if (handle && is_extension(code)) release_extension(handle, types[code].destroy);
}

/* This lock is taken before the owners' lock. fork() runs the prepare handlers in reverse order, so
 * this one is registered after theirs. */
__attribute__((constructor(MXSHIM_OWNER_PRIORITY + 1))) static void handle_forks(void) {
  pthread_atfork(lock, unlock, unlock);
}
