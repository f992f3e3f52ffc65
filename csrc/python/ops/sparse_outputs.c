/* The sparse outputs of one call, which its kernel allocates as it runs. */
#include "python/ops/sparse.h"
#include "simd/spans.h"

typedef struct SparseOutput {
  PyObject *blank;      /* a tuple of the fields below */
  Parts parts;          /* all NULL until the kernel asks */
  PyObject *superseded; /* arrays that the kernel has outgrown, and may still read */
} SparseOutput;

/* The fields of mxshim.host.sparse_outputs.Blank. */
enum { BLANK_CLASS, BLANK_SHAPE_NAME, BLANK_OTHERS };

/* `blank_output(storage, dtype's code, *types of the inputs)` may refuse the output, so it is asked
 * before the kernel runs. */
static PyObject *ask_for_blank(const Call *call, const Operand *output) {
  SCRATCH(PyObject *, args, 2 + call->num_inputs);
  if (!args) return NULL;
  args[0] = PyLong_FromLong(output->storage), args[1] = PyLong_FromLong(output->spec.dtype);
  for (int i = 0; i < call->num_inputs; i++) {
    args[2 + i] = (PyObject *)Py_TYPE(call->operands[i].value);
  }
  PyObject *blank = args[0] && args[1]
                        ? PyObject_Vectorcall(hooks.blank_output, args, 2 + call->num_inputs, NULL)
                        : NULL;
  Py_XDECREF(args[0]);
  Py_XDECREF(args[1]);
  return blank;
}

bool sparse_outputs_start(Call *call) {
  const int count = call->count - call->num_inputs;
  if (!(call->sparse_outputs = PyMem_Calloc(count, sizeof(SparseOutput)))) return PyErr_NoMemory();
  for (int i = 0; i < count; i++) {
    const Operand *output = call->operands + call->num_inputs + i;
    if (output->storage && !(call->sparse_outputs[i].blank = ask_for_blank(call, output))) {
      return false;
    }
  }
  return true;
}

void sparse_outputs_end(Call *call) {
  for (int i = 0; call->sparse_outputs && i < call->count - call->num_inputs; i++) {
    SparseOutput *output = call->sparse_outputs + i;
    Py_XDECREF(output->blank);
    Py_XDECREF(output->superseded);
    parts_clear(&output->parts);
  }
  PyMem_Free(call->sparse_outputs);
}

/* The arrays of one output that still need their zeros. */
typedef struct {
  PyArrayObject *arrays[3];
  size_t count, bytes;
} Unzeroed;

/* Without `unzeroed`, the array may hold anything. */
static PyArrayObject *new_part(int dtype, int ndim, const npy_intp *shape, size_t alignment,
                               Unzeroed *unzeroed) {
  bool zeroed = false;
  PyArrayObject *part =
      (PyArrayObject *)array_new(dtypes[dtype], ndim, shape, alignment, unzeroed ? &zeroed : NULL);
  if (part && unzeroed && !zeroed) {
    unzeroed->arrays[unzeroed->count++] = part;
    unzeroed->bytes += PyArray_NBYTES(part);
  }
  return part;
}

static void zero_all(const Unzeroed *unzeroed) {
  const bool is_long = unzeroed->bytes >= LONG_PASS * sizeof(int64_t);
  PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
  for (size_t i = 0; i < unzeroed->count; i++) {
    PyArrayObject *array = unzeroed->arrays[i];
    mxshim_share_zeroing(PyArray_DATA(array), PyArray_NBYTES(array));
  }
  if (thread) PyEval_RestoreThread(thread);
}

static int64_t indptr_size(const Operand *output) {
  return output->storage == MXSHIM_CSR ? output->spec.shape[0] + 1 : 0;
}

static bool allocate_parts(const Call *call, const Operand *output, npy_intp count, Parts *parts) {
  const MXShimOptions options = call->plan->native->options;
  const npy_intp offsets = indptr_size(output);
  const int ndim = offsets ? 1 : output->spec.ndim;
  npy_intp shape[MXSHIM_MAX_NDIM] = {count}, room = NPY_MAX_INTP / 16 / Py_MAX(count, 1);
  for (int axis = 1; axis < ndim; axis++) {
    shape[axis] = output->spec.shape[axis];
    room /= Py_MAX(shape[axis], 1);
  }
  if (!room) return PyErr_NoMemory(); /* The size in bytes would wrap round. */
  const size_t word = sizeof(int64_t);
  Unzeroed unzeroed = {0};
  const bool ok =
      (parts->data = new_part(output->spec.dtype, ndim, shape, options.alignment,
                              options.skip_zeroing ? NULL : &unzeroed)) &&
      (parts->indices = new_part(MXSHIM_INT64, 1, &count, word, &unzeroed)) &&
      (!offsets || (parts->indptr = new_part(MXSHIM_INT64, 1, &offsets, word, &unzeroed)));
  if (ok) zero_all(&unzeroed);
  return ok;
}

static bool resize(const Call *call, int number, npy_intp count) {
  SparseOutput *output = call->sparse_outputs + number;
  Parts *parts = &output->parts;
  if (parts->data && count <= PyArray_DIM(parts->indices, 0)) { /* MXNet shrinks it in place. */
    return keep_first_rows(&parts->data, count) && keep_first_rows(&parts->indices, count);
  }
  if (parts->data) {
    PyObject *kept = PyTuple_Pack(4, parts->data, parts->indices,
                                  (PyObject *)parts->indptr ?: Py_None,
                                  output->superseded ?: Py_None);
    if (!kept) return false;
    Py_XSETREF(output->superseded, kept);
    parts_clear(parts);
  }
  if (allocate_parts(call, call->operands + call->num_inputs + number, count, parts)) return true;
  return parts_clear(parts), false;
}

bool sparse_output_allocate(Call *call, int number, int count, int offsets, void **pointers) {
  const bool exists = 0 <= number && number < call->count - call->num_inputs;
  const int index = call->num_inputs + (exists ? number : 0);
  if (!exists || !call->operands[index].storage) {
    return refuse(call, MXSHIM_NOT_SPARSE_OUTPUT, 0, number);
  }
  if (count < 0 || offsets != indptr_size(call->operands + index)) {
    mxshim_fail_at(MXSHIM_BAD_SPARSE_REQUEST, index, count, offsets);
    return explain(call);
  }
  if (!resize(call, number, count)) return false;
  const Parts *parts = &call->sparse_outputs[number].parts;
  pointers[0] = PyArray_DATA(parts->data), pointers[1] = PyArray_DATA(parts->indices);
  pointers[2] = parts->indptr ? PyArray_DATA(parts->indptr) : NULL;
  return true;
}

/* The class's constructor is skipped, as it would check everything again. */
static PyObject *assemble(PyObject *blank, const Parts *parts, MXShimSpec whole) {
  PyTypeObject *type = (PyTypeObject *)PyTuple_GET_ITEM(blank, BLANK_CLASS);
  PyObject *attributes = PyTuple_GET_ITEM(blank, BLANK_OTHERS), *no_arguments = PyTuple_New(0);
  PyObject *tensor = no_arguments ? type->tp_new(type, no_arguments, NULL) : NULL;
  PyObject *shape = tensor ? shape_tuple(whole) : NULL;
  bool ok = shape && !PyObject_SetAttr(tensor, PyTuple_GET_ITEM(blank, BLANK_SHAPE_NAME), shape);
  Py_XDECREF(no_arguments);
  Py_XDECREF(shape);
  for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(attributes); i++) {
    PyObject *pair = PyTuple_GET_ITEM(attributes, i);
    ok = !PyObject_SetAttr(tensor, PyTuple_GET_ITEM(pair, 0), PyTuple_GET_ITEM(pair, 1));
  }
  ok = ok && !PyObject_SetAttr(tensor, part_names.data, (PyObject *)parts->data) &&
       !PyObject_SetAttr(tensor, part_names.indices, (PyObject *)parts->indices) &&
       !(parts->indptr && PyObject_SetAttr(tensor, part_names.indptr, (PyObject *)parts->indptr));
  if (!ok) Py_CLEAR(tensor);
  return tensor;
}

PyObject *sparse_output_finish(Call *call, int number) {
  SparseOutput *output = call->sparse_outputs + number;
  const int index = call->num_inputs + number;
  /* An output that was never allocated is all zeros, as in MXNet. */
  if (!output->parts.data && !resize(call, number, 0)) return NULL;
  const MXShimSpec whole = call->operands[index].spec;
  const Verdict verdict = parts_check(&output->parts, whole, false);
  if (!verdict.status) return assemble(output->blank, &output->parts, whole);
  if (verdict.status != MXSHIM_RAISED) refuse(call, verdict.status, index, verdict.got);
  return NULL;
}
