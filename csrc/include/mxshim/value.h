/* The values that cross the C boundary, laid out as in MXNet 2.0 and DLPack.
 * Include this after dlpack.h or MXNet's own headers: their definitions then stand in for ours. */
#ifndef MXSHIM_VALUE_H_
#define MXSHIM_VALUE_H_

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
