/* For LD_PRELOAD: refuses one chosen allocation of mxshim's, and counts those not yet freed.
 *
 * An allocation is mxshim's if the stack reaches its code through nothing but helpers, such as
 * strdup, operator new or PyTuple_New. One made by Python code or by an operator is not. */
#include <Python.h>
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unwind.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

/* Each kind of helper has a bit. For a range of mxshim's code, `helpers` has the kinds that may lie
 * between it and the allocator on the stack. For a helper's range it is 0. */
static struct {
  uintptr_t start, end;
  int kind, helpers;
} ranges[64];
static int num_ranges;
static uintptr_t evaluator;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *blocks[1 << 16];
static _Atomic long countdown;
int held;
bool watching, refused;

void add_range(uintptr_t start, uintptr_t end, int kind, int helpers) {
  ranges[num_ranges++] = (__typeof__(*ranges)){start, end, kind, helpers};
}

void watch(void *evaluates_python, long successes) {
  evaluator = (uintptr_t)evaluates_python;
  countdown = successes;
  refused = false, watching = true;
}

typedef struct {
  int passed;
  bool ours;
} Walk;

static _Unwind_Reason_Code visit(struct _Unwind_Context *frame, void *state) {
  Walk *walk = state;
  const uintptr_t address = _Unwind_GetIP(frame);
  for (int i = 0; i < num_ranges && _Unwind_GetRegionStart(frame) != evaluator; i++) {
    if (address < ranges[i].start || address >= ranges[i].end) continue;
    walk->ours = ranges[i].helpers && !(walk->passed & ~ranges[i].helpers);
    walk->passed |= ranges[i].kind;
    return ranges[i].helpers ? _URC_END_OF_STACK : _URC_NO_REASON;
  }
  return _URC_END_OF_STACK;
}

static bool is_ours(void) {
  Walk walk = {0};
  if (watching) _Unwind_Backtrace(visit, &walk);
  return walk.ours;
}

static void *keep(void *block) {
  pthread_mutex_lock(&mutex);
  if (block) blocks[held++] = block;
  pthread_mutex_unlock(&mutex);
  return block;
}

static bool forget(void *block) {
  pthread_mutex_lock(&mutex);
  int i = held;
  while (i && blocks[i - 1] != block) i--;
  if (i) blocks[i - 1] = blocks[--held];
  pthread_mutex_unlock(&mutex);
  return i;
}

static void *refuse(void) { return refused = true, errno = ENOMEM, NULL; }

#define ALLOCATE(call) (!is_ours() ? (call) : countdown-- ? keep(call) : refuse())

void *malloc(size_t size) { return ALLOCATE(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return ALLOCATE(__libc_calloc(count, size)); }
void *aligned_alloc(size_t unit, size_t size) { return ALLOCATE(__libc_memalign(unit, size)); }

int posix_memalign(void **block, size_t unit, size_t size) {
  return (*block = aligned_alloc(unit, size)) ? 0 : ENOMEM;
}

#define REALLOCATE(call)                   \
  ({                                       \
    const bool kept = forget(old);         \
    void *block = ALLOCATE(call);          \
    if (!block && size && kept) keep(old); \
    block;                                 \
  })

void *realloc(void *old, size_t size) { return REALLOCATE(__libc_realloc(old, size)); }

void free(void *block) {
  forget(block);
  __libc_free(block);
}

/* A free-threaded Python cannot be told to use malloc, so its own allocators are wrapped. */

static void *python_calloc(void *wrapped, size_t count, size_t size) {
  const PyMemAllocatorEx *real = wrapped;
  return ALLOCATE(real->calloc(real->ctx, count, size));
}

/* This gives zeros, as there PyList_New reads an unset pointer if it is refused the items. */
static void *python_malloc(void *wrapped, size_t size) { return python_calloc(wrapped, 1, size); }

static void *python_realloc(void *wrapped, void *old, size_t size) {
  const PyMemAllocatorEx *real = wrapped;
  return REALLOCATE(real->realloc(real->ctx, old, size));
}

static void python_free(void *wrapped, void *block) {
  const PyMemAllocatorEx *real = wrapped;
  forget(block);
  real->free(real->ctx, block);
}

void wrap_allocators(__typeof__(PyMem_GetAllocator) get, __typeof__(PyMem_SetAllocator) set) {
  static PyMemAllocatorEx real[PYMEM_DOMAIN_OBJ + 1];
  for (int domain = PYMEM_DOMAIN_MEM; domain <= PYMEM_DOMAIN_OBJ; domain++) {
    get(domain, real + domain);
    set(domain, &(PyMemAllocatorEx){real + domain, python_malloc, python_calloc, python_realloc,
                                    python_free});
  }
}
