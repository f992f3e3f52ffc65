/* Serving operators that are written in Python, to any host. csrc/provider/exports.c calls this. */
#ifndef MXSHIM_PYTHON_PROVIDER_SERVED_H_
#define MXSHIM_PYTHON_PROVIDER_SERVED_H_

#include "provider/provider.h"
#include "python/ops/ops.h"

enum { NUM_SPARES = 16 };

/* Each lane parses attributes for itself, so that threads share no reference count. */
typedef PER_LANE(
  PyObject *parsed;             /* a slot: a dict from texts to (texts, settings) */
  PyObject *latest;             /* a slot: one of those pairs */
  PyObject *spares[NUM_SPARES]; /* slots: arrays that loans.c uses again */
) Caches;

/* The base of mxshim.provider.definition.Definition, which describes the fields that it sets. */
typedef struct {
  PyObject_HEAD
  PyObject *target;
  char stateful, takes_lists, infers_shape, infers_type, hears_of_records;
  char takes_training, trains_by_default, has_training_default, owns_training_name;
  size_t largest_copied;

  /* These belong to loans.c. Each word has a bit for each place among the arrays of a call. */
  _Atomic uint64_t tried, kept, replaced;
  Caches caches[NUM_LANES];
} Definition;

/* The leading fields of mxshim.provider.definition.Settings, a tuple. */
enum { SETTINGS_GIVEN, SETTINGS_NUM_OUTPUTS, SETTINGS_MUTATED, SETTINGS_TRAINING, SETTINGS_SHARED };

/* A definition with its attributes, and a state's instance. */
typedef struct {
  Definition *definition;
  PyObject *settings, *instance; /* held */
  bool holds_definition;         /* or else the caller's Op does */
  bool spoiled; /* the instance holds a view of memory that is no longer its own */
} Kernel;

/* definition.c */
bool kernel_for(const MXShimRequest *request, Kernel *kernel);
void kernel_clear(Kernel *kernel);
extern PyTypeObject DefinitionType;
extern PyObject *listed_definitions;

/* Records the exception unless `ok`, and lets the GIL go. */
static inline int finish(bool ok, PyGILState_STATE gil) {
  if (!ok) exception_record_current();
  PyGILState_Release(gil);
  return ok;
}

/* The same, for a kernel that served one request. */
static inline int kernel_finish(Kernel *kernel, bool ok, PyGILState_STATE gil) {
  if (!ok) exception_record_current();
  kernel_clear(kernel);
  return finish(true, gil) && ok;
}

/* serve.c: the attributes that were given, as a dict that the operator cannot spoil. */
PyObject *keywords_for(const Kernel *kernel);

/* inference.c */
int infer_arity(const MXShimRequest *request, int *num_inputs, int *num_outputs);
int infer_mutated(const MXShimRequest *request, int **indices, int *count);
int infer_dtypes(const MXShimRequest *request, int *inputs, int num_inputs, int *outputs,
                 int num_outputs);
int infer_shapes(const MXShimRequest *request, const MXShimShapes *given, MXShimShapes *inputs,
                 MXShimShapes *outputs);

/* states.c */
void *state_create(const MXShimRequest *request);
void state_destroy(void *kernel);
PyObject *instance_at(PyObject *module, PyObject *address);

/* loans.c: one tensor of a call, and the array that the operator is given for it. */
typedef struct {
  MXShimSpec spec;
  void *data;
  size_t size;
  int position;
  uint64_t place;       /* its bit in a Definition's words */
  PyObject **spare;
  bool is_output, is_written, is_large;
  bool is_lent;         /* `array` is a view of the host's memory, and not a copy */
  bool is_stored;       /* the host has its result already */
  PyArrayObject *array; /* held, or NULL */
} Loan;

bool has_spec(PyObject *value, MXShimSpec spec); /* whether it is a plain array with that spec */
bool loan_describe(Loan *loan, Caches *caches, const MXShimWork *work, int position,
                   bool is_mutated);
bool loan_begin(Loan *loan, Definition *definition, const MXShimWork *work);
/* Makes `value` the result: an array of the loan's spec, or None for zeros. */
bool loan_store(Loan *loan, Definition *definition, const MXShimWork *work, PyObject *value);
/* `ok` says whether the call has succeeded so far, and so does the result. */
bool loans_end(Loan *loans, int count, Kernel *kernel, const MXShimWork *work, bool ok);
PyObject *move_array(PyObject *module, PyObject *args);

#endif
