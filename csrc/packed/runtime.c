/* The table that a library of packed functions is given. */
#include "packed/runtime.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pthread_key_t last_copy;

__attribute__((constructor)) static void set_up(void) { pthread_key_create(&last_copy, free); }

static int copy_result(const char *data, size_t size, int code, MXNetValue *result,
                       int *result_code) {
  MXNetByteArray *copy = malloc(sizeof *copy + size + 1);
  if (!copy) return mxshim_fail(MXSHIM_NO_MEMORY, NULL);
  char *bytes = (char *)(copy + 1);
  if (size) memcpy(bytes, data, size);
  bytes[size] = 0;
  *copy = (MXNetByteArray){bytes, size};
  free(pthread_getspecific(last_copy)); /* only now: `data` may be the previous result */
  pthread_setspecific(last_copy, copy);
  result->v_handle = code == MXSHIM_STR ? (void *)bytes : copy;
  *result_code = code;
  return 0;
}

static int fail(const char *message) { return mxshim_fail(MXSHIM_FAILED, message); }

static int expect(const int *codes, int count, const int *expected, int num_expected) {
  char detail[256];
  if (count != num_expected) {
    snprintf(detail, sizeof detail, "it takes %d argument(s), but got %d", num_expected, count);
    return mxshim_fail(MXSHIM_WRONG_ARGUMENT, detail);
  }
  for (int i = 0; i < count; i++) {
    if (codes[i] == expected[i]) continue;
    snprintf(detail, sizeof detail, "argument %d is %s, but must be %s", i,
             mxshim_type_name(codes[i]), mxshim_type_name(expected[i]));
    return mxshim_fail(MXSHIM_WRONG_ARGUMENT, detail);
  }
  return 0;
}

static MXShimFunction *(*get_in_python)(const char *name);
static int (*set_in_python)(const char *name, MXShimFunction *function);

void mxshim_use_registry(MXShimFunction *(*get)(const char *name),
                         int (*set)(const char *name, MXShimFunction *function)) {
  get_in_python = get, set_in_python = set;
}

static MXShimFunction *get_global(const char *name) {
  MXSHIM_PASS_GATE(open);
  return open ? get_in_python(name) : NULL;
}

static int set_global(const char *name, MXShimFunction *function) {
  MXSHIM_PASS_GATE(open);
  return open ? !set_in_python(name, function) : mxshim_fail(MXSHIM_PYTHON_GONE, NULL);
}

const MXShimRuntime *mxshim_packed_runtime(void) {
  static const MXShimRuntime runtime = {
      mxshim_packed_call, mxshim_retain, mxshim_release, mxshim_new_function, mxshim_new_array,
      copy_result, fail, mxshim_fault_text, expect, get_global, set_global};
  return &runtime;
}
