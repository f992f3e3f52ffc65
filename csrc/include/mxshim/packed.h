/* Packed functions: C and Python call each other through one type-erased signature. A library that
 * includes this header links nothing. The signature and the codes up to 11 are MXNet 2.0's; the
 * rest is mxshim's own.
 *
 * Arguments are borrowed for the call. A result carries one reference, which the caller releases.
 * Functions, arrays and extension values have references; for other codes, retain and release do
 * nothing. A str or bytes result stays valid until the thread's next packed call. */
#ifndef MXSHIM_PACKED_H_
#define MXSHIM_PACKED_H_

#include "value.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef */
enum {
  MXSHIM_INT = 0,        /* v_int64, and bool too */
  MXSHIM_UINT = 1,       /* v_uint64; from Python, only what int64 cannot hold */
  MXSHIM_FLOAT = 2,      /* v_float64 */
  MXSHIM_HANDLE = 3,     /* v_handle, opaque */
  MXSHIM_NULL = 4,       /* None */
  MXSHIM_DTYPE = 5,      /* v_type */
  MXSHIM_DEVICE = 6,     /* v_uint64: DLPack's device type, and the device's number << 32 */
  MXSHIM_OBJECT = 7,     /* v_handle, of libmxnet */
  MXSHIM_STR = 8,        /* v_str, in UTF-8 */
  MXSHIM_BYTES = 9,      /* v_handle: MXNetByteArray */
  MXSHIM_ARGUMENT = 10,  /* a result only: the argument whose position is v_int64 */
  MXSHIM_NDARRAY = 11,   /* v_handle, of libmxnet */
  MXSHIM_ARRAY = 12,     /* v_handle: MXShimArray, which starts with a DLTensor */
  MXSHIM_FUNCTION = 13,  /* v_handle: MXShimFunction */
  MXSHIM_FIRST_EXTENSION = 65, /* v_handle: the value itself */
  MXSHIM_END_EXTENSION = 128
};

/* Returns 0, or else nonzero with an error set. The result starts as MXSHIM_NULL. */
typedef int (*MXShimPackedCall)(void *self, const MXNetValue *values, const int *codes, int count,
                                MXNetValue *result, int *result_code);

/* Only the runtime makes these two, as each has a reference count in front of it. */
typedef struct {
  MXShimPackedCall call;
  void *self;
} MXShimFunction;
typedef struct {
  DLTensor tensor; /* `strides` is NULL if it is contiguous in C order */
  int read_only;
} MXShimArray;

/* Any thread may call these at any time. Those that return an int return 0 for success. */
typedef struct {
  int (*call)(MXShimFunction *function, const MXNetValue *values, const int *codes, int count,
              MXNetValue *result, int *result_code);
  void (*retain)(void *handle, int code);
  void (*release)(void *handle, int code);

  /* The last release calls `destroy(self)`, unless that is NULL. So does a failure, which gives
   * NULL. The array copies the shape and the strides, but not the data. */
  MXShimFunction *(*new_function)(MXShimPackedCall call, void *self, MXShimDestroy destroy);
  MXShimArray *(*new_array)(const DLTensor *tensor, void *self, MXShimDestroy destroy);
  /* Makes a result of MXSHIM_STR or MXSHIM_BYTES from a copy of `data`. */
  int (*copy_result)(const char *data, size_t size, int code, MXNetValue *result, int *result_code);

  /* Sets this thread's error and returns nonzero. To pass on an error, just return nonzero. */
  int (*fail)(const char *message);
  const char *(*last_error)(void);
  /* Fails, naming the position, unless the codes are the expected ones. */
  int (*expect)(const int *codes, int count, const int *expected, int num_expected);

  /* The registry that Python shares. Getting gives a reference, or NULL. */
  MXShimFunction *(*get_global)(const char *name);
  int (*set_global)(const char *name, MXShimFunction *function);
} MXShimRuntime;

/* A function, or else an extension type. A library's list ends with a NULL name. */
typedef struct {
  const char *name;
  MXShimPackedCall call;
  int code;
  MXShimDestroy destroy;
} MXShimExport;
typedef const MXShimExport *(*MXShimGetExports)(const MXShimRuntime *runtime);
/* end cdef */

/* Set when the library is loaded. */
extern __attribute__((visibility("hidden"))) const MXShimRuntime *mxshim_runtime;

#ifdef __cplusplus
}
#define MXSHIM_EXTERN_C_ extern "C"
#else
#define MXSHIM_EXTERN_C_
#endif

/* The head of a packed function, whose parameters are named as in MXShimPackedCall. */
#define MXSHIM_PACKED(name)                                                                    \
  int name(void *self MXSHIM_UNUSED_, const MXNetValue *values MXSHIM_UNUSED_,                 \
           const int *codes MXSHIM_UNUSED_, int count MXSHIM_UNUSED_,                          \
           MXNetValue *result MXSHIM_UNUSED_, int *result_code MXSHIM_UNUSED_)
#define MXSHIM_UNUSED_ __attribute__((unused))

/* Inside one: returns an error unless the arguments have exactly these codes. */
#define MXSHIM_EXPECT(...)                                                                     \
  do {                                                                                         \
    const int expected_[] = {__VA_ARGS__}, number_ = sizeof expected_ / sizeof(int);           \
    int same_ = count == number_;                                                              \
    for (int i_ = 0; same_ && i_ < number_; i_++) same_ = codes[i_] == expected_[i_];          \
    if (!same_) return mxshim_runtime->expect(codes, count, expected_, number_);               \
  } while (0)

/* Once in a library, with a list of MXSHIM_FUNCTION_NAMED and MXSHIM_TYPE_NAMED. */
#define MXSHIM_EXPORT(...)                                                                     \
  const MXShimRuntime *mxshim_runtime;                                                         \
  MXSHIM_EXTERN_C_ __attribute__((visibility("default"))) const MXShimExport *                 \
  mxshim_exports_v1(const MXShimRuntime *runtime) {                                            \
    static const MXShimExport exports[] = {__VA_ARGS__, {NULL, NULL, 0, NULL}};                \
    mxshim_runtime = runtime;                                                                  \
    return exports;                                                                            \
  }
#define MXSHIM_FUNCTION_NAMED(name, function) {name, function, 0, NULL}
#define MXSHIM_TYPE_NAMED(name, code, destroy) {name, NULL, code, destroy}

#ifdef __cplusplus
namespace mxshim {

/* Specialise this with a code to make T an extension type, and export extension_type<T>(name). */
template <class T>
struct extension_type_info {
  static const int code = 0;
};

template <class T>
MXShimExport extension_type(const char *name) {
  static_assert(extension_type_info<T>::code != 0, "specialise extension_type_info for this type");
  return {name, nullptr, extension_type_info<T>::code, [](void *value) { delete (T *)value; }};
}

/* Makes a value from `new` the result, which takes it over. */
template <class T>
int give(T *value, MXNetValue *result, int *result_code) {
  static_assert(extension_type_info<T>::code != 0, "specialise extension_type_info for this type");
  result->v_handle = value;
  *result_code = extension_type_info<T>::code;
  return 0;
}

}  // namespace mxshim
#endif
#endif
