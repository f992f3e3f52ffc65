/* The entry points of ABI 11, which make this module an operator library like any other. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/gate.h"
#include "provider/provider.h"

#define EXPORT __attribute__((visibility("default")))
#define ATTRS MXShimToken token, MXShimStrings keys, MXShimStrings values, int num_attrs
#define REQUEST &(MXShimRequest){token, keys, values, num_attrs}

/* The rest of the function may call Python. */
#define REQUIRE_PYTHON()   \
  MXSHIM_PASS_GATE(open); \
  if (!open) return !mxshim_fail(MXSHIM_PYTHON_GONE, NULL)

static const MXShimServer *server;

void mxshim_provide(uintptr_t address) { server = (const MXShimServer *)address; }

EXPORT int _opVersion(void) { return 11; }

EXPORT int initialize(int mxnet_version) {
  (void)mxnet_version;
  return server != NULL; /* not in a process that never imported mxshim */
}

EXPORT int _opRegSize(void) {
  REQUIRE_PYTHON();
  return server ? mxshim_py_count() : 0;
}

EXPORT void _opRegGet(int index, const char **name, int *is_subgraph,
                      const char ***forward_devices, MXShimToken **forwards, int *num_forwards,
                      const char ***backward_devices, MXShimToken **backwards, int *num_backwards,
                      const char ***create_devices, MXShimToken **creates, int *num_creates,
                      MXShimToken *parse_attrs, MXShimToken *infer_type,
                      MXShimToken *infer_storage, MXShimToken *infer_shape,
                      MXShimToken *mutate_inputs) {
  MXSHIM_PASS_GATE(open);
  const MXShimOp *found = open ? mxshim_py_registration(index) : NULL;
  const MXShimOp op = found ? *found : (MXShimOp){.name = ""};
  *name = op.name, *is_subgraph = op.is_subgraph;
  *forward_devices = op.forward.devices, *forwards = op.forward.tokens;
  *backward_devices = op.backward.devices, *backwards = op.backward.tokens;
  *create_devices = op.create.devices, *creates = op.create.tokens;
  *num_forwards = op.forward.count, *num_backwards = op.backward.count;
  *num_creates = op.create.count;
  *parse_attrs = op.parse_attrs, *infer_type = op.infer_type, *infer_storage = op.infer_storage;
  *infer_shape = op.infer_shape, *mutate_inputs = op.mutate_inputs;
}

EXPORT void _opCallFree(void *pointer) { free(pointer); }

EXPORT int _opCallParseAttrs(ATTRS, int *num_inputs, int *num_outputs) {
  REQUIRE_PYTHON();
  return server->arity(REQUEST, num_inputs, num_outputs);
}

EXPORT int _opCallMutateInputs(ATTRS, int **indices, int *count) {
  REQUIRE_PYTHON();
  return server->mutated(REQUEST, indices, count);
}

EXPORT int _opCallInferType(ATTRS, int *inputs, int num_inputs, int *outputs, int num_outputs) {
  REQUIRE_PYTHON();
  return server->dtypes(REQUEST, inputs, num_inputs, outputs, num_outputs);
}

EXPORT int _opCallInferShape(ATTRS, unsigned **in_shapes, int *in_ndims, int num_inputs,
                             unsigned ***new_in_shapes, int **new_in_ndims,
                             unsigned ***out_shapes, int **out_ndims, int num_outputs) {
  REQUIRE_PYTHON();
  MXShimShapes inputs = {.count = num_inputs}, outputs = {.count = num_outputs};
  const MXShimShapes given = {in_shapes, in_ndims, num_inputs};
  if (!server->shapes(REQUEST, &given, &inputs, &outputs)) return 0;
  *new_in_shapes = inputs.rows, *new_in_ndims = inputs.ndims;
  *out_shapes = outputs.rows, *out_ndims = outputs.ndims;
  return 1;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* All is dense. MXNet would assume that too, but then could not bind an auxiliary state. */
EXPORT int _opCallInferSType(ATTRS, int *inputs, int num_inputs, int *outputs, int num_outputs) {
  for (int i = 0; i < num_inputs; i++) inputs[i] = MXSHIM_DENSE;
  for (int i = 0; i < num_outputs; i++) outputs[i] = MXSHIM_DENSE;
  return 1;
}

/* States */

static void destroy_kernel(void *kernel) {
  MXSHIM_PASS_GATE(open);
  if (open) server->destroy(kernel);
}

static atomic_int num_creating;
static atomic_bool is_exiting;

static void *create_state(const MXShimRequest *request) {
  void *kernel = server->create(request);
  if (!kernel) return NULL;
  MXShimProvidedState *state = calloc(1, sizeof *state);
  if (state) state->owner = mxshim_owner_of_kind(MXSHIM_KIND_PYTHON_STATE, kernel, destroy_kernel);
  if (!state || !state->owner) {
    free(state);
    server->destroy(kernel);
    return mxshim_fail(MXSHIM_NO_MEMORY, NULL), NULL;
  }
  state->head[9] = 1;
  return state;
}

EXPORT int _opCallCreateOpState(ATTRS, const char *device, int device_id, unsigned **in_shapes,
                                int *in_ndims, int num_inputs, const int *in_dtypes,
                                void **result) {
  REQUIRE_PYTHON();
  num_creating++; /* first, so that mxshim_close_late_instances either sees this or is seen */
  void *state = is_exiting ? (mxshim_fail(MXSHIM_PYTHON_GONE, NULL), NULL) : create_state(REQUEST);
  num_creating--;
  if (state) *result = state;
  return state != NULL;
}

void mxshim_close_late_instances(void) {
  is_exiting = true;
  for (int ms = 0; ms < 1000 * MXSHIM_TIMEOUT_SECONDS; ms++, usleep(1000)) {
    if (num_creating <= 0 && !mxshim_live_count(MXSHIM_KIND_PYTHON_STATE)) return;
    mxshim_close_all();
  }
}

static void forget_other_threads(void) { num_creating = 0; }

__attribute__((constructor)) static void handle_forks(void) {
  pthread_atfork(NULL, NULL, forget_other_threads);
}

EXPORT void _opCallDestroyOpState(void *state) {
  MXShimOwner *owner = ((MXShimProvidedState *)state)->owner;
  free(state);
  mxshim_owner_free(owner);
}

/* Kernels */

#define TENSORS                                                                                   \
  const int64_t **in_shapes, int *in_ndims, void **in_data, int *in_dtypes, size_t *in_versions,  \
      const char **in_devices, int *in_device_ids, int num_inputs, const int64_t **out_shapes,    \
      int *out_ndims, void **out_data, int *out_dtypes, size_t *out_versions,                     \
      const char **out_devices, int *out_device_ids, int num_outputs, MXShimAlloc alloc_cpu,      \
      void *cpu_context, MXShimAlloc alloc_gpu, void *gpu_context, void *cuda_stream,             \
      MXShimAllocSparse alloc_sparse, void *sparse_context, int *in_storage, int *out_storage,    \
      void **in_indices, void **out_indices, void **in_indptr, void **out_indptr,                 \
      int64_t *in_indices_lengths, int64_t *out_indices_lengths, int64_t *in_indptr_lengths,      \
      int64_t *out_indptr_lengths, void *cpu_random, void *gpu_random
#define WORK(is_forward)                                                      \
  &(MXShimWork){is_forward,                                                   \
                {in_shapes, in_ndims, in_data, in_dtypes, num_inputs},        \
                {out_shapes, out_ndims, out_data, out_dtypes, num_outputs},   \
                mxshim_run_of(alloc_cpu, cpu_context)}

/* PyGILState_Ensure would make and free a thread state for every call on a host's own thread. After
 * any callback of its own, cffi keeps one until the thread ends. */
static void meet_thread(MXShimAlloc alloc_cpu, void *cpu_context) {
  if (!server->knows_thread()) mxshim_py_meet_thread(!mxshim_run_of(alloc_cpu, cpu_context));
}

EXPORT int _opCallFCompute(ATTRS, TENSORS) {
  REQUIRE_PYTHON();
  meet_thread(alloc_cpu, cpu_context);
  return server->run_stateless(REQUEST, WORK(!((uintptr_t)token & MXSHIM_TOKEN_BACKWARD)));
}

static void unlock(MXShimOwner **owner) { mxshim_owner_unlock(*owner); }

EXPORT int _opCallFStatefulCompute(int is_forward, void *state, TENSORS) {
  REQUIRE_PYTHON();
  meet_thread(alloc_cpu, cpu_context);
  void *kernel;
  MXShimOwner *owner = ((MXShimProvidedState *)state)->owner;
  const int status = mxshim_owner_lock(owner, &kernel);
  if (status) return !mxshim_fail(status, NULL);
  __attribute__((cleanup(unlock))) MXShimOwner *held = owner;
  return server->run(kernel, WORK(is_forward));
}

/* Messages. MXNet reads the whole list after every call, so ours holds only the fault that the
 * calling thread has not read yet. */

EXPORT int _msgSize(void) { return mxshim_fault()->status != MXSHIM_OK; }

EXPORT void _msgGet(int index, const char **text) {
  *text = mxshim_fault_text();
  mxshim_fault_clear();
}

/* There is no partitioner or pass, so no host calls these for anything but the counts.
 * MXNet still requires each symbol. */
#define NONE(name) EXPORT int name(void) { return 0; }
NONE(_partRegSize)
NONE(_partRegGetCount)
NONE(_partRegGet)
NONE(_partCallSupportedOps)
NONE(_partCallCreateSelector)
NONE(_partCallSelect)
NONE(_partCallSelectInput)
NONE(_partCallSelectOutput)
NONE(_partCallFilter)
NONE(_partCallReset)
NONE(_partCallReviewSubgraph)
NONE(_passRegSize)
NONE(_passRegGet)
NONE(_passCallGraphPass)
