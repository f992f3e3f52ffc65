/* The C entry points of an MXNet operator library, ABI 7, 10 and 11.
 * Those that return a status return nonzero for success. Any of them may throw. */
#ifndef MXSHIM_OP_ABI_H_
#define MXSHIM_OP_ABI_H_

#include <stddef.h>
#include <stdint.h>

#include "value.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef */
/* One of an operator's own functions. The host only ever hands it back to the library. */
typedef void *MXShimToken;
typedef const char *const *MXShimStrings;

/* Services that the host offers to a running kernel. */
typedef void *(*MXShimAlloc)(void *context, int size);
typedef void (*MXShimAllocSparse)(void *context, int output, int indices_length,
                                  int indptr_length, void **data, int64_t **indices,
                                  int64_t **indptr);

typedef int (*MXShimCount)(void);
typedef int (*MXShimInitialize)(int mxnet_version);
typedef void (*MXShimGetMessage)(int index, const char **text);
typedef int (*MXShimGetPartitioner)(int index, const char **name);
typedef void (*MXShimGetPass)(int index, MXShimToken *body, const char **name);

/* Each of the three kinds of kernel is a list of device names beside a list of tokens. */
typedef void (*MXShimGetOp)(
    int index, const char **name, int *is_subgraph,
    const char ***forward_devices, MXShimToken **forwards, int *num_forwards,
    const char ***backward_devices, MXShimToken **backwards, int *num_backwards,
    const char ***create_devices, MXShimToken **creates, int *num_creates,
    MXShimToken *parse_attrs, MXShimToken *infer_type, MXShimToken *infer_storage,
    MXShimToken *infer_shape, MXShimToken *mutate_inputs);

typedef int (*MXShimParseAttrs)(MXShimToken token, MXShimStrings keys, MXShimStrings values,
                                int num_attrs, int *num_inputs, int *num_outputs);

/* Serves dtypes and storage types alike, and may rewrite `inputs`. */
typedef int (*MXShimInferCodes)(MXShimToken token, MXShimStrings keys, MXShimStrings values,
                                int num_attrs, int *inputs, int num_inputs, int *outputs,
                                int num_outputs);

/* The caller gives every array that comes back, and each shape in them, to _opCallFree. */
typedef int (*MXShimInferShape)(MXShimToken token, MXShimStrings keys, MXShimStrings values,
                                int num_attrs, unsigned **in_shapes, int *in_ndims,
                                int num_inputs, unsigned ***new_in_shapes, int **new_in_ndims,
                                unsigned ***out_shapes, int **out_ndims, int num_outputs);

/* The caller gives `*indices` to _opCallFree. */
typedef int (*MXShimMutateInputs)(MXShimToken token, MXShimStrings keys, MXShimStrings values,
                                  int num_attrs, int **indices, int *num_indices);

typedef int (*MXShimCreateState)(MXShimToken token, MXShimStrings keys, MXShimStrings values,
                                 int num_attrs, const char *device, int device_id,
                                 unsigned **in_shapes, int *in_ndims, int num_inputs,
                                 const int *in_dtypes, void **state);
typedef int (*MXShimCreateStateV7)(MXShimToken token, MXShimStrings keys, MXShimStrings values,
                                   int num_attrs, void **state);

typedef int (*MXShimCompute)(
    MXShimToken token, MXShimStrings keys, MXShimStrings values, int num_attrs,
    const int64_t **in_shapes, int *in_ndims, void **in_data, int *in_dtypes,
    size_t *in_versions, const char **in_devices, int *in_device_ids, int num_inputs,
    const int64_t **out_shapes, int *out_ndims, void **out_data, int *out_dtypes,
    size_t *out_versions, const char **out_devices, int *out_device_ids, int num_outputs,
    MXShimAlloc alloc_cpu, void *cpu_context, MXShimAlloc alloc_gpu, void *gpu_context,
    void *cuda_stream, MXShimAllocSparse alloc_sparse, void *sparse_context,
    int *in_storage, int *out_storage, void **in_indices, void **out_indices,
    void **in_indptr, void **out_indptr, int64_t *in_indices_lengths,
    int64_t *out_indices_lengths, int64_t *in_indptr_lengths, int64_t *out_indptr_lengths,
    void *cpu_random, void *gpu_random);

typedef int (*MXShimComputeStateful)(
    int is_forward, void *state,
    const int64_t **in_shapes, int *in_ndims, void **in_data, int *in_dtypes,
    size_t *in_versions, const char **in_devices, int *in_device_ids, int num_inputs,
    const int64_t **out_shapes, int *out_ndims, void **out_data, int *out_dtypes,
    size_t *out_versions, const char **out_devices, int *out_device_ids, int num_outputs,
    MXShimAlloc alloc_cpu, void *cpu_context, MXShimAlloc alloc_gpu, void *gpu_context,
    void *cuda_stream, MXShimAllocSparse alloc_sparse, void *sparse_context,
    int *in_storage, int *out_storage, void **in_indices, void **out_indices,
    void **in_indptr, void **out_indptr, int64_t *in_indices_lengths,
    int64_t *out_indices_lengths, int64_t *in_indptr_lengths, int64_t *out_indptr_lengths,
    void *cpu_random, void *gpu_random);

/* The exports that a host without graphs needs, each under its symbol's name. */
typedef struct {
  MXShimCount _opVersion;
  MXShimInitialize initialize;
  MXShimCount _opRegSize;
  MXShimGetOp _opRegGet;
  MXShimDestroy _opCallFree;
  MXShimParseAttrs _opCallParseAttrs;
  MXShimInferCodes _opCallInferType;
  MXShimInferCodes _opCallInferSType;
  MXShimInferShape _opCallInferShape;
  MXShimMutateInputs _opCallMutateInputs;
  MXShimCompute _opCallFCompute;
  MXShimCreateState _opCallCreateOpState; /* an MXShimCreateStateV7 in ABI 7 */
  MXShimComputeStateful _opCallFStatefulCompute;
  MXShimDestroy _opCallDestroyOpState; /* from ABI 11 */
  MXShimCount _partRegSize;
  MXShimGetPartitioner _partRegGetCount;
  MXShimCount _passRegSize;
  MXShimGetPass _passRegGet;
  MXShimCount _msgSize;     /* from ABI 10 */
  MXShimGetMessage _msgGet; /* from ABI 10 */
} MXShimEntries;
/* end cdef */

#ifdef __cplusplus
}
#endif
#endif
