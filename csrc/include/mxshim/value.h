/* The values that cross the C boundary, laid out as in MXNet 2.0 and DLPack.
 * Include this after dlpack.h or MXNet's own headers: their definitions then stand in for ours. */
#ifndef MXSHIM_VALUE_H_
#define MXSHIM_VALUE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(DLPACK_VERSION) && !defined(DLPACK_MAJOR_VERSION)
/* cdef */
typedef struct {
  uint8_t code; /* 0 signed, 1 unsigned, 2 floating point */
  uint8_t bits; /* of one lane */
  uint16_t lanes;
} DLDataType;

typedef struct {
  int32_t device_type; /* 1 for the CPU */
  int32_t device_id;
} DLDevice;

typedef struct {
  void *data;
  DLDevice device; /* `ctx` in MXNet's copy of DLPack */
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides; /* in elements, or NULL */
  uint64_t byte_offset;
} DLTensor;
/* end cdef */
#endif

#ifndef MXNET_RUNTIME_C_RUNTIME_API_H_
/* cdef */
typedef union {
  int64_t v_int64;
  double v_float64;
  void *v_handle;
  const char *v_str;
  uint64_t v_uint64;
  DLDataType v_type;
} MXNetValue;

typedef struct {
  const char *data;
  size_t size;
} MXNetByteArray;
/* end cdef */
#endif

/* cdef */
/* Frees `pointer`. Its owner calls this exactly once, on any thread. */
typedef void (*MXShimDestroy)(void *pointer);
/* end cdef */

#ifdef __cplusplus
}
#endif
#endif
