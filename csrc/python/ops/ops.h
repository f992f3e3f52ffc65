/* Calling operators. A call reads each array as an Operand, through its library's Adapter. Its
 * Binding finds a Plan for those operands, and `replay` runs that on them. */
#ifndef MXSHIM_PYTHON_OPS_OPS_H_
#define MXSHIM_PYTHON_OPS_OPS_H_

#include "python/fastcall.h"
#include "python/ops/loaded_op.h"
#include "python/ops/statuses.h"

extern PyTypeObject AdapterType, BindingType, LauncherType, LoadedOpType, PlanType;

/* module.c: what Python does for C, as mxshim.host.binding lists it. */
extern struct Hooks {
  PyObject *choose_adapter, *spell, *merge, *refuse_attribute, *explain, *warn_of_leak, *launcher,
      *row_sparse, *blank_output, *shares_memory;
} hooks;
extern PyArray_Descr *dtypes[MXSHIM_NUM_DTYPES];

/* The base of mxshim.arrays.adapter.Adapter, which describes these fields. Any may be NULL. */
typedef struct {
  PyObject_HEAD
  const struct ExchangeTable *table;
  int (*describe)(PyObject *plain, DLTensor *result); /* the table's, or a quicker one */
  PyObject *plain_types, *is_lazy, *is_tracked, *is_tracking, *is_casting;
  PyObject *reads_all, *wrote, *adopt, *check_result;
  Py_ssize_t alignment;
  char is_sparse;
} Adapter;

/* An observer is a function, or a (dict, key, value) that is true unless the dict has that. */
static inline int is_observing(PyObject *observer) {
  if (!observer || !PyTuple_CheckExact(observer)) return holds(observer, NULL);
  PyObject *const *fields = PySequence_Fast_ITEMS(observer);
  /* The result is only compared, so another thread may replace it meanwhile. */
  PyObject *value = PyDict_GetItemWithError(fields[0], fields[1]);
  return value || !PyErr_Occurred() ? value != fields[2] : -1;
}

enum {
  CONTIGUOUS = 1, /* in C order, native-endian, and aligned for its dtype */
  READ_ONLY = 2,
  IS_COPY = 4,    /* writing to it would not change what the caller gave */
  STAGED = 8,     /* the kernel gets `copy` instead */
  TO_ADOPT = 16,  /* a new NumPy array, which the call's adapter has yet to make its own */
};

typedef struct {
  MXShimSpec spec;
  int storage, gpu;
  unsigned flags;
  void *data;
  PyObject *value;         /* what the caller gave, or NULL for a new output */
  PyObject *owner;         /* the array or tensor that holds the memory */
  PyArrayObject *layout;   /* a NumPy array at the same address, or else NULL and: */
  const int64_t *strides;  /* in elements, or NULL if it is contiguous */
  Adapter *adapter;        /* NULL for NumPy's own arrays */
  PyObject *held, *copy;   /* the operand's only references; `held` keeps `owner` and `layout` */
} Operand;

/* The fields of mxshim.arrays.adapter.Reading, a tuple. */
enum {
  READING_OWNER, READING_LAYOUT, READING_GPU, READING_IS_COPY, READING_SHAPE, READING_STORAGE,
  READING_INDICES, READING_INDPTR, READING_SIZE
};

enum { OPERANDS_ON_STACK = 8 };

/* One call, from the reading of its operands to its result. It borrows all but what says "held". */
typedef struct Call {
  MXShimRun run; /* first, so that the host's callbacks can find the rest */
  PyObject *registration, *attrs;
  Plan *plan, *creator;
  PyObject *state; /* an Owner, a GPU's state, or NULL */
  int keep;
  PyObject *workspace; /* NULL, or what serves the kernel's CPU workspaces */

  Operand *operands; /* the inputs, then the outputs */
  int num_inputs, count, capacity;
  bool has_out, is_backward, has_sparse, any_order, python_reads;
  Adapter *adapter; /* that of the results, or NULL for NumPy */
  int gpu;

  struct SparseOutput *sparse_outputs;     /* held, by sparse_outputs.c */
  PyObject *stream, *blocks, *begun;       /* held, by launch.c */
  void *side_stream, *fence;               /* the caller's stream or NULL, and a CUDA event */
  int capturing, driver_error;
  PyObject *type, *exception, *traceback;  /* held: what a request for memory raised */
  Operand on_stack[OPERANDS_ON_STACK];
} Call;

static inline void call_start(Call *call, PyObject *registration, PyObject *attrs) {
  /* One initializer for it all would compile to `rep stos`, a tenth of a small call. */
  call->run = (MXShimRun){.is_call = true};
  call->plan = call->creator = NULL;
  call->state = call->workspace = call->type = NULL;
  call->sparse_outputs = NULL;
  call->keep = call->num_inputs = call->count = 0;
  call->has_out = call->is_backward = call->has_sparse = call->any_order = false;
  call->adapter = NULL, call->python_reads = false;
  call->registration = registration, call->attrs = attrs;
  call->operands = call->on_stack, call->capacity = OPERANDS_ON_STACK;
  call->gpu = MXSHIM_ANY_DEVICE;
}

static inline void operand_start(Operand *operand, PyObject *value, int gpu) {
  operand->value = operand->owner = value;
  operand->storage = MXSHIM_DENSE, operand->gpu = gpu;
  operand->layout = NULL, operand->strides = NULL, operand->adapter = NULL;
  operand->held = operand->copy = NULL;
}

static inline PyObject *allocate_numpy(MXShimSpec spec, size_t alignment, bool *zeroed,
                                       void **data) {
  PyObject *array = array_new(dtypes[spec.dtype], spec.ndim, spec.shape, alignment, zeroed);
  if (array) *data = PyArray_DATA((PyArrayObject *)array);
  return array;
}

/* operand.c */
enum Need {
  NEEDS_DATA,
  NEEDS_SPEC,
  NEEDS_PLAIN, /* C must be able to read it alone, or else the read stops with no exception */
};
enum Read { READ_FAILED, READ_DONE, READ_TRACKED, READ_UNUSUAL };
bool operands_start(void); /* once, as the module is made */
enum Read call_read(Call *call, PyObject *const *values, Py_ssize_t count, enum Need need);
Adapter *adapter_for(PyObject *value); /* borrowed */
bool call_reserve(Call *call, Py_ssize_t count);
void call_end(Call *call);
PyArrayObject *operand_window(const Operand *operand); /* a new reference */

/* exchange.c: DLPack's C exchange table. Reading gives false, and no exception, if it cannot. */
PyObject *exchange_use(PyObject *adapter, PyObject *types);
bool exchange_read(Operand *operand);
PyObject *exchange_new(const Adapter *adapter, MXShimSpec spec, size_t size, size_t alignment,
                       void **data);

/* libtorch.c */
PyObject *use_libtorch(PyObject *module, PyObject *args);

/* attrs.c */
PyObject *attrs_pack(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);

static inline Py_ssize_t find_keyword(PyObject *keywords, const char *wanted) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keywords); i++) {
    PyObject *name = PyTuple_GET_ITEM(keywords, i);
    const bool may_be =
        (size_t)PyUnicode_GET_LENGTH(name) == strlen(wanted) && PyUnicode_IS_ASCII(name);
    if (may_be && !memcmp(PyUnicode_DATA(name), wanted, strlen(wanted))) return i;
  }
  return -1;
}

/* plan.c */
Plan *plan_wrap(MXShimPlan *native, const Call *call); /* takes over `native` */
PyObject *plan_new_state(PyObject *plan, PyObject *any_shape);
bool plan_announce_leak(Plan *plan);

/* explain.c. Each has Python raise the exception for a fault, and gives false. */
MXSHIM_COLD bool explain(const Call *call);
MXSHIM_COLD bool refuse(const Call *call, int status, int index, int64_t got);
MXSHIM_COLD bool refuse_with_exception(const Call *call, int status, int index);
PyObject *shape_tuple(MXShimSpec spec);

/* staging.c: copies for the operands that a kernel cannot use where they lie. */
bool choose_staged(Call *call, bool *any);
bool stage(Call *call, void **data);
bool copy_back(Call *call);

/* replay.c. With `keep`, it gives (result, plan, state, kept, adapter). A state that must run no
 * other forward before this call's backward comes as (state, turn). */
PyObject *replay(Call *call);
bool check_like_plan(const Call *call, int first);
/* Makes `array` a new output in place of the one that was allocated, if that can be done. */
bool replace_output(Call *call, int index, PyArrayObject *array);

/* requests.c: MXShimRun's `allocate`. */
int serve_request(MXShimRun *run, int service, const int *numbers, void **pointers);
/* Raises what a request raised, and gives false, unless the kernel did without. */
bool settle_requests(Call *call, int status);

/* launch.c: what a call on a GPU adds to a replay. */
PyObject *launch_allocate(Call *call, int output, void **data);
bool launch_enter(Call *call);
PyObject *launch_allocate_like(Call *call, PyObject *array, void **data);
PyObject *launch_workspace(Call *call, int size);
bool launch_begin(Call *call, PyObject **owner);
bool launch_check(Call *call, int status);
bool launch_leave(Call *call);

/* sparse_parts.c */
bool sparse_start(void); /* once, as the module is made */
PyObject *sparse_check(PyObject *module, PyObject *args);

/* sparse_inputs.c */
/* Gives a tuple of Reading's fields. NULL with no exception leaves the value to Python. */
PyObject *sparse_read(PyObject *value);
bool sparse_list_indices(Call *call); /* It makes `run.sparse`, which call_end frees. */
bool sparse_write_indices(const Call *call); /* of mutated inputs, after the kernel */
bool sparse_indices_overlap(const Operand *input, const void *start, size_t size);

/* sparse_outputs.c. `number` counts from the first output. */
bool sparse_outputs_start(Call *call);
bool sparse_output_allocate(Call *call, int number, int count, int offsets, void **pointers);
PyObject *sparse_output_finish(Call *call, int number);
void sparse_outputs_end(Call *call);

/* fingerprint.c */
PyObject *fingerprint(PyObject *module, PyObject *const *arrays, Py_ssize_t count);

#endif
