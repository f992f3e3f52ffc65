/* What calls share: a loaded operator, and its plans. */
#ifndef MXSHIM_PYTHON_OPS_LOADED_OP_H_
#define MXSHIM_PYTHON_OPS_LOADED_OP_H_

#include <stdatomic.h>

#include "python/ops/table.h"

/* The leading fields of mxshim.loader.registry.Registration, a tuple. */
enum { REGISTRATION_NAME, REGISTRATION_DEFINITION };

typedef struct Plan {
  PyObject_HEAD
  MXShimPlan *native;
  PyObject *registration, *attrs;
  struct Plan *backward;      /* the latest, or NULL; under the plan's lock, as are the specs */
  PyObject *launcher;         /* on a GPU */
  PyObject *inputs, *outputs; /* as Python's specs, once they have been asked for */
  bool is_python;
  atomic_bool leaks_unannounced; /* its library cannot destroy states, and has had no warning */
} Plan;

/* What a thread's last call used. Most calls are like it, and comparing costs less than hashing. */
typedef PER_LANE(
  PyObject *plan;            /* a slot, for a plan of dense tensors on the CPU */
  PyObject *keywords;        /* a slot, which attrs.c describes */
  const void *_Atomic attrs; /* only to compare with, as it may have been freed */
) Latest;

/* An operator under one set of load options, with the tables that all its bindings share. */
typedef struct {
  PyObject_HEAD
  const MXShimOp *native;
  MXShimOptions options;
  bool is_python;
  PyObject *registration;
  Table spellings; /* from keywords to attributes, as bytes */
  Table plans;     /* from attributes and an operand signature to a Plan */
  Latest latest[NUM_LANES];
} LoadedOp;

struct Call;

/* loaded_op.c. A call whose `num_inputs` is -1 asks for the operator's arity alone. */
Plan *plan_for(LoadedOp *op, Latest *latest, struct Call *call);
void plan_done(Latest *latest, Plan *plan); /* takes over the reference that `plan_for` gave */

/* attrs.c. `values` are those of `keywords`, of which the one at `skip` is no attribute. The result
 * is borrowed from `*holder`, which goes to `attrs_done`. */
PyObject *attrs_of_keywords(LoadedOp *op, Latest *latest, PyObject *base, PyObject *keywords,
                            PyObject *const *values, Py_ssize_t skip, PyObject **holder);
void attrs_done(Latest *latest, PyObject *holder);

#endif
