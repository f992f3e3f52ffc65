/* What the files of the vectorcall module share. */
#ifndef MXSHIM_PYTHON_FASTCALL_H_
#define MXSHIM_PYTHON_FASTCALL_H_

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mxshim_numpy_api
#ifndef MXSHIM_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "host/host.h"

extern const MXShimApi *api;
extern PyTypeObject OwnerType, PlanType, DispatcherType, NamespaceType, ProgramType, KernelType,
    FunctionType, ShortcutType, LaunchType;

/* MXSHIM_PASS_GATE, for this module, which reaches the gate through `api`. */
static inline void leave_gate(const bool *entered) { api->gate_leave(entered); }
#define PASS_GATE(name) __attribute__((cleanup(leave_gate))) const bool name = api->gate_enter()

static inline void forget_failure(void) { api->failure_set((MXShimFailure){0}); }

/* calls.c */
/* Has Python raise the error for `status`, through `subject._fail(status, failed_in)`. */
PyObject *raise_status(PyObject *subject, int status, int failed_in);

PyObject *tuple_of(PyObject *const *items, Py_ssize_t count);
/* Takes the references. Gives one output bare, others as a tuple, and NULL unless `ok`. */
static inline PyObject *result_of(PyObject *const *outputs, int count, bool ok) {
  if (ok && count == 1) return outputs[0];
  PyObject *result = ok ? tuple_of(outputs, count) : NULL;
  while (count) Py_DECREF(outputs[--count]);
  return result;
}
/* Makes the call even if an exception is set, which then stands. True if none is set after it. */
bool call_finally(PyObject *function, PyObject *const *args, size_t count);
/* Calls `self.method(args, kwargs)`, with `last` after them unless it is NULL. */
PyObject *call_with_arguments(PyObject *self, const char *method, PyObject *last,
                              PyObject *const *args, Py_ssize_t num_positional, PyObject *keywords);
PyObject *alloc_vectorcallable(PyTypeObject *type);
#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL
#define KEEP_FIELD(field) Py_INCREF(self->field = given.field)
#define DROP_FIELD(field) Py_DECREF(self->field)

static inline bool intern(PyObject **name, const char *text) {
  return *name || (*name = PyUnicode_InternFromString(text));
}

/* owner.c */
typedef struct {
  PyObject_HEAD
  MXShimOwner *native;
  PyObject *maker; /* what it depends on, and what words its errors */
} Owner;
PyObject *owner_wrap(MXShimOwner *native, PyObject *maker);
PyObject *own(PyObject *module, PyObject *args);
/* An "O&" converter from an Owner, or from None to NULL. */
int owner_or_none(PyObject *object, void *owner);

/* signature.c: a call's arguments, less their data, as words that can be compared. */
enum { SIGNATURE_WORDS = 256 };
typedef struct {
  size_t length;
  Py_ssize_t num_arrays;
  uint64_t words[SIGNATURE_WORDS];
  PyObject *arrays[1 + SIGNATURE_WORDS]; /* borrowed, in the order met, after a spare place */
} Signature;
/* False if it is too long, or holds anything whose meaning its bits do not settle. */
bool signature_read(Signature *signature, uint64_t scope, PyObject *const *args,
                    Py_ssize_t num_positional, PyObject *keywords);
PyObject *signature_of(PyObject *module, PyObject *const *args, Py_ssize_t count,
                       PyObject *keywords);

/* plan.c */
typedef struct {
  PyObject_HEAD
  MXShimPlan *native;
  PyObject *out_dtypes; /* a tuple */
  PyObject *mutated;    /* bytes: for each input, whether the kernel writes to it */
} Plan;
static inline bool is_written(const Plan *plan, Py_ssize_t index) {
  return index >= plan->native->num_inputs || PyBytes_AS_STRING(plan->mutated)[index];
}
/* Numbers the tensors' versions, and makes the call without the GIL. */
int plan_enter(Plan *plan, Owner *state, MXShimCall *call);
/* `arrays` is the inputs, then all of the outputs or none. */
PyObject *plan_replay(PyObject *plan, Owner *state, PyObject *const *arrays, Py_ssize_t count);

/* arrays.c */
PyObject *array_new(PyArray_Descr *dtype, int ndim, const npy_intp *shape, size_t alignment,
                    bool zero);
PyObject *array_for_python(PyObject *module, PyObject *args);
PyObject *data_address(PyObject *module, PyObject *array);

static inline bool is_aligned(PyArrayObject *array, size_t alignment) {
  return ((uintptr_t)PyArray_DATA(array) & (alignment - 1)) == 0;
}

static inline bool overlap(const void *one, size_t size, const void *other, size_t other_size) {
  return (uintptr_t)other < (uintptr_t)one + size && (uintptr_t)one < (uintptr_t)other + other_size;
}

static inline size_t size_in_bytes(PyArray_Descr *dtype, int ndim, const npy_intp *shape) {
  size_t size = PyDataType_ELSIZE(dtype);
  for (int i = 0; i < ndim; i++) size *= shape[i];
  return size;
}

/* Gives MXShimCall's `to_zero`: `sizes`, filled in, or NULL. */
static inline const size_t *bytes_to_zero(const Plan *self, size_t *sizes) {
  const MXShimPlan *plan = self->native;
  if (!plan->host.zero_outputs) return NULL;
  for (int i = 0, at = plan->num_inputs; i < plan->num_outputs; i++, at++) {
    PyArray_Descr *dtype = (PyArray_Descr *)PyTuple_GET_ITEM(self->out_dtypes, i);
    sizes[i] = size_in_bytes(dtype, plan->ndims[at], plan->shapes[at]);
  }
  return sizes;
}

/* invoke.c */
typedef struct Request {
  MXShimExtras extras;
  /* Gives a new reference to the address or addresses, or to None to leave it to the host. */
  PyObject *(*ask)(struct Request *self, int service, const int *numbers);
  PyObject *type, *value, *traceback; /* of the first request that raised */
} Request;
/* `plan_enter`, but if a request's exception stopped the kernel, that is set. */
int plan_serve(Plan *plan, Owner *state, MXShimCall *call, Request *request);
PyObject *plan_invoke(PyObject *plan, PyObject *const *args, Py_ssize_t count);

/* launch.c. `data` has the addresses of `arrays`, and room for those of new outputs. */
PyObject *launch_replay(PyObject *launch, PyObject *state, PyObject *const *arrays, int count,
                        void **data);

/* exchange.c */
PyObject *exchange_register(PyObject *module, PyObject *args);
PyObject *exchange_window(PyObject *module, PyObject *const *args, Py_ssize_t count);
/* Returns a number above zero for the object's type, or else 0 and no error. The tensor's shape
 * is good until the next call. */
int exchange_read(PyObject *object, DLTensor *tensor);
/* Makes an output on the CPU, for a type that has a table. */
PyObject *exchange_new(int type, const MXShimPlan *plan, int output, DLDataType dtype, void **data);

/* sparse.c */
PyObject *index_faults(PyObject *module, PyObject *args);

/* exception.c. `release_object` drops a reference from any thread, through the gate. */
void release_object(void *object);
PyObject *exception_record(PyObject *module, PyObject *exception);
void exception_record_current(void);
PyObject *exception_take(PyObject *module, PyObject *arguments);

/* values.c */
PyObject *packed_bind(PyObject *module, PyObject *args);
PyObject *packed_share(PyObject *module, PyObject *args);
PyObject *object_at(PyObject *module, PyObject *address);

/* serve.c */
PyObject *serve(PyObject *module, PyObject *args);

/* program.c. `inner_loop(ufunc, index)` gives C's pow() for None. */
PyObject *inner_loop(PyObject *module, PyObject *args);
PyObject *packet_archs(PyObject *module, PyObject *arguments);

/* fingerprint.c */
PyObject *fingerprint(PyObject *module, PyObject *const *arrays, Py_ssize_t count);

#endif
