/* The runtime behind mxshim/packed.h, and what Python needs of it beyond that table. */
#ifndef MXSHIM_PACKED_RUNTIME_H_
#define MXSHIM_PACKED_RUNTIME_H_

#include "core/gate.h"
#include "core/owner.h"
#include "core/fault.h"
#include "mxshim/packed.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef */
const MXShimRuntime *mxshim_packed_runtime(void);

/* `name` is for messages, and must last. `destroy` is NULL but for extension types written in C. */
void mxshim_define_type(int code, const char *name, MXShimDestroy destroy);
/* The code that an extension value is counted under, or 0 if it has no reference count. */
int mxshim_extension_code(void *value);
/* Starts to count a value from C whose one reference has just been handed over. */
int mxshim_extension_adopt(void *value, int code);
/* Destroy callbacks that give up one reference. */
void mxshim_release_shared(void *function_or_array);
void mxshim_release_extension(void *value);

MXSHIM_IN_PYTHON MXShimFunction *mxshim_py_get_global(const char *name);
MXSHIM_IN_PYTHON int mxshim_py_set_global(const char *name, MXShimFunction *function);
/* The registry is Python's, and libmxshim reaches it through those two. */
void mxshim_use_registry(MXShimFunction *(*get)(const char *name),
                         int (*set)(const char *name, MXShimFunction *function));
/* end cdef */

/* What lies in front of an MXShimFunction or an MXShimArray. */
typedef struct {
  long references; /* atomic */
  void *self;
  MXShimDestroy destroy;
  MXShimOwner *owner; /* NULL for the arrays that Python lends, which are too brief to count */
} MXShimShared;
#define MXSHIM_SHARED(body) ((MXShimShared *)(body) - 1)

void mxshim_retain(void *handle, int code);
void mxshim_release(void *handle, int code);
MXShimFunction *mxshim_new_function(MXShimPackedCall call, void *self, MXShimDestroy destroy);
MXShimArray *mxshim_new_array(const DLTensor *tensor, void *self, MXShimDestroy destroy);
const char *mxshim_type_name(int code);
/* Adds a reference. Gives 1 if that was the first, so that `destroy` is owed a call, 0 if it was
 * not, and -1 when out of memory. */
int mxshim_extension_share(void *value, int code, MXShimDestroy destroy);
/* Catches what the function throws, and drops an error that it recovered from. */
int mxshim_packed_call(MXShimFunction *function, const MXNetValue *values, const int *codes,
                       int count, MXNetValue *result, int *result_code);

#ifdef __cplusplus
}
#endif
#endif
