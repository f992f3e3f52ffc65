#ifndef MXSHIM_PYTHON_PROGRAM_H_
#define MXSHIM_PYTHON_PROGRAM_H_

#include "python/fastcall.h"

#include "simd/broadcast.h"

typedef struct {
  PyObject_HEAD
  const MXShimProgram *native; /* the Python subclass keeps it alive */
  PyArray_Descr *dtype;
  PyObject *sources; /* for each result, an output's index or ~index of a scalar */
  bool gives_tuple;
  /* Bit masks of inputs. Python must check a call's shapes unless each has one of full shape. */
  PyObject *full_groups;
} Program;

/* A call's arrays, all in C order. The inputs broadcast to the shape that the outputs have. */
typedef struct {
  PyArrayObject *arrays[2 * MXSHIM_MAX_OPERANDS]; /* the inputs, then the outputs if given */
  int num_inputs, num_outputs;                    /* the latter is -1 without out= */
  int ndim;
  npy_intp shape[MXSHIM_MAX_NDIM], size;
  uint32_t smaller; /* a bit for each input that has another shape */
  MXShimOperands operands;
} Contiguous;

/* These two tell whether the arrays can be walked without NumPy's iterator. They raise nothing. */
bool read_inputs(Contiguous *self);
bool read_outputs(Contiguous *self, PyObject *out);

PyObject *program_run_contiguous(const Program *self, const double *arguments, Contiguous *call);

/* Returns 1 if all the watches of mxshim.packet.watches hold, 0 if not, and -1 for an exception. */
int watches_hold(PyObject *watches);

#endif
