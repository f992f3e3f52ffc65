/* What calls share: a loaded operator, and its plans. */
#ifndef MXSHIM_PYTHON_OPS_LOADED_OP_H_
#define MXSHIM_PYTHON_OPS_LOADED_OP_H_

#include "python/ops/table.h"

/* The leading fields of mxshim.loader.registry.Registration, a tuple. */
enum { REGISTRATION_NAME, REGISTRATION_DEFINITION };

typedef struct Plan {
  PyObject_HEAD
  MXShimPlan *native;
  PyObject *registration, *attrs;
  struct Plan *backward;      /* the latest, or NULL */
  PyObject *launcher;         /* on a GPU */
  PyObject *inputs, *outputs; /* as Python's specs, once they have been asked for */
  bool is_python;
  bool leaks_unannounced;     /* its library cannot destroy states, and no warning has said so */
} Plan;

/* An operator under one set of load options, with the tables that all its bindings share. */
typedef struct {
  PyObject_HEAD
  const MXShimOp *native;
  MXShimOptions options;
  PyObject *registration;
  Table spellings; /* from keywords to attributes, as bytes */
  Table plans;     /* from attributes and an operand signature to a Plan */
  PyObject *latest_keywords; /* see attrs.c */
  Plan *latest;    /* of those for dense tensors on the CPU, or NULL */
} LoadedOp;

struct Call;

/* A call whose `num_inputs` is -1 asks for the operator's arity alone. */
Plan *plan_for(LoadedOp *op, struct Call *call);

#endif
