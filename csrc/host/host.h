/* The host side of the operator ABI. Every function that returns an int returns a status from
 * core/status.h, lets no exception out, and must be called without the GIL.
 *
 * `attrs` is `num_attrs` pairs of NUL-terminated strings, back to back: key, value, key, value.
 * `shapes` is each tensor's number of dimensions followed by those dimensions. */
#ifndef MXSHIM_HOST_HOST_H_
#define MXSHIM_HOST_HOST_H_

#include "core/gate.h"
#include "core/owner.h"
#include "core/status.h"
#include "mxshim/op_abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef */
#define MXSHIM_MAX_NDIM 32

typedef struct {
  MXShimEntries entries;
  int abi;
  MXShimOwner *turns;  /* NULL if it is always safe to enter */
  int shares_failures; /* it reports through core/status.h */
} MXShimLibrary;

/* What _opRegGet says about one operator. */
typedef struct {
  const char **devices;
  MXShimToken *tokens;
  int count;
} MXShimKernels;
typedef struct {
  const char *name;
  int is_subgraph;
  MXShimKernels forward, backward, create;
  MXShimToken parse_attrs, infer_type, infer_storage, infer_shape, mutate_inputs;
} MXShimRegistration;

/* A library, with the options that it was loaded under. */
typedef struct {
  const MXShimLibrary *library;
  int exclusive; /* one call at a time */
  int zero_outputs;
  size_t alignment;
} MXShimHost;

/* Loading. A library is never closed or freed. */
int mxshim_dlopen(const char *path, void **handle);
void *mxshim_dlsym(void *handle, const char *name);
int mxshim_is_loaded(const char *path);
int mxshim_detach_pages(uintptr_t start, size_t size, int protection);
MXShimLibrary *mxshim_library_new(void);
int mxshim_initialize(const MXShimLibrary *library, int mxnet_version);
int mxshim_count(const MXShimLibrary *library, MXShimCount entry, int *count);
int mxshim_get_op(const MXShimLibrary *library, int index, MXShimRegistration *op);
int mxshim_get_pass(const MXShimLibrary *library, int index, const char **name);
int mxshim_get_partitioner(const MXShimLibrary *library, int index, const char **name);

/* Inference. `counts` receives the numbers of inputs and outputs. */
int mxshim_parse_attrs(const MXShimHost *host, MXShimToken token, const char *attrs,
                       int num_attrs, int *counts);
/* `indices` receives up to `capacity` of them, and `*count` their number. */
int mxshim_mutated_inputs(const MXShimHost *host, MXShimToken token, const char *attrs,
                          int num_attrs, int *indices, int capacity, int *count);
/* `codes` holds the inputs' codes, then the outputs', and is rewritten in place. */
int mxshim_infer_codes(const MXShimHost *host, MXShimInferCodes entry, MXShimToken token,
                       const char *attrs, int num_attrs, int *codes, int num_inputs,
                       int num_outputs);
/* `answer` receives its own length, then the shapes of inputs and outputs. */
int mxshim_infer_shapes(const MXShimHost *host, MXShimToken token, const char *attrs,
                        int num_attrs, const int64_t *shapes, int num_inputs, int num_outputs,
                        int64_t *answer);

enum { MXSHIM_IN_KERNEL, MXSHIM_IN_CREATOR, MXSHIM_IN_DESTRUCTOR };

/* Everything about a call but its data. The arrays list inputs, then outputs. */
enum { MXSHIM_STATELESS, MXSHIM_STATE_FORWARD, MXSHIM_STATE_BACKWARD };
typedef struct {
  MXShimHost host;
  int num_inputs, num_outputs;
  const int64_t **shapes;
  int *ndims;
} MXShimPlan;

/* `token` is the kernel, or for a stateful operator its creator. Returns the plan's address for
 * the vectorcall module to own, or 0 when out of memory. */
uintptr_t mxshim_plan_new(const MXShimHost *host, int mode, MXShimToken token,
                          const char *attrs, int num_attrs, const int64_t *shapes,
                          const int *dtypes, int num_inputs, int num_outputs);

/* Asks the library about a dense forward plan's call with other attributes. If every answer is the
 * plan's own, `*result` is a new plan with those, yet to be placed. If not, it is 0. */
int mxshim_plan_again(uintptr_t plan, const MXShimRegistration *op, const char *mutated,
                      const char *attrs, int num_attrs, uintptr_t *result);

/* Moves a new plan from dense tensors on the CPU. `gpu` is a device's number or -1, and `storage`
 * has MXNet's code for each tensor. */
void mxshim_plan_place(uintptr_t plan, int gpu, const int *storage);

/* Gives the calling thread MXNet's random streams for `seed`. */
int mxshim_seed(uint32_t seed);

/* Starts or stops watching this thread's kernels. Returns whether one drew from its CPU streams
 * since the last call. */
int mxshim_watch_draws(int watch);

/* The MXShimApi table, for the vectorcall module. */
uintptr_t mxshim_api(void);
/* end cdef */

enum { MXSHIM_ALLOC_CPU, MXSHIM_ALLOC_GPU, MXSHIM_ALLOC_SPARSE };

/* What a call has beyond dense tensors on the CPU. */
typedef struct MXShimExtras {
  void *stream, *gpu_random;
  /* NULL, or four rows with a word for each tensor: its indices, its indptr, and their lengths. */
  int64_t *sparse;
  /* Gets the first look at each request for memory. MXSHIM_NOT_OFFERED leaves it to the host. */
  int (*allocate)(struct MXShimExtras *self, int service, const int *numbers, void **pointers);
  /* NULL if memset will do. Otherwise it returns nonzero to fail the call. */
  int (*zero)(struct MXShimExtras *self, void *data, size_t size);
} MXShimExtras;

typedef struct {
  void **data;           /* inputs, then outputs */
  void **holders;        /* NULL, or the Python object that keeps each of those alive */
  int count;
  const size_t *to_zero; /* NULL, or the bytes to clear in each output once the call is certain */
  size_t first_version;  /* the tensors get version IDs that count up from this one */
  MXShimExtras *extras;  /* or NULL */
  int failed_in;         /* set when it is not the kernel that failed */
} MXShimCall;

/* The call that a kernel was given this allocator for, or NULL if the host is not ours. */
const MXShimCall *mxshim_call_of(MXShimAlloc alloc_cpu, void *cpu_context);

/* The vectorcall module links nothing: it gets these pointers, so that C state exists once. */
typedef struct {
  /* With no `state`, a stateful plan makes one for this call alone. */
  int (*invoke)(const MXShimPlan *plan, MXShimOwner *state, MXShimCall *call);
  int (*create_state)(const MXShimPlan *plan, MXShimOwner **state);
  void (*plan_free)(MXShimPlan *plan);
  MXShimOwner *(*owner_new)(int kind, void *pointer, MXShimDestroy destroy);
  int (*owner_close)(MXShimOwner *owner);
  int (*owner_is_closed)(MXShimOwner *owner);
  int (*owner_free)(MXShimOwner *owner);
  void (*settle)(void);
  MXShimFailure (*failure_take)(void);
  int (*failure_set)(MXShimFailure failure);
  bool (*gate_enter)(void);
  void (*gate_leave)(const bool *entered);
} MXShimApi;

#ifdef __cplusplus
}
#endif
#endif
