/* Running a packet program on NumPy arrays: directly if they are contiguous, or through NumPy's
 * iterator, which broadcasts, gathers, allocates and copes with overlap. */
#include "python/packet/program.h"

#include <math.h>

#define NO_IMPORT_UFUNC
#define PY_UFUNC_UNIQUE_SYMBOL mxshim_unused_ufunc_api
#include <numpy/ufuncobject.h>

enum { WORTH_RELEASING_GIL = 4096 };

static bool walk_iterators(void *iterators, int worker, size_t start, size_t stop,
                           MXShimEvaluator *evaluator) {
  NpyIter *iterator = ((NpyIter **)iterators)[worker];
  char *message; /* given this to report errors in, the next two calls need no GIL */
  if (!NpyIter_ResetToIterIndexRange(iterator, start, stop, &message)) return false;
  NpyIter_IterNextFunc *next = NpyIter_GetIterNext(iterator, &message);
  if (!next) return false;
  do {
    mxshim_evaluate(evaluator, NpyIter_GetDataPtrArray(iterator),
                    *NpyIter_GetInnerLoopSizePtr(iterator));
  } while (next(iterator));
  return true;
}

static PyObject *result_at(const Program *self, Py_ssize_t index, PyArrayObject *const *outputs,
                           const double *scalars) {
  const long source = PyLong_AsLong(PyTuple_GET_ITEM(self->sources, index));
  if (source >= 0) return Py_NewRef((PyObject *)outputs[source]);
  double wide = scalars[~source];
  float narrow = wide;
  return PyArray_Scalar(self->dtype->type_num == NPY_FLOAT ? (void *)&narrow : &wide, self->dtype,
                        NULL);
}

static PyObject *run(const Program *self, const double *arguments, size_t size, MXShimWalk walk,
                     void *arrays, PyArrayObject *const *outputs) {
  double scalars[mxshim_program_scalars(self->native) + 1];
  memcpy(scalars, arguments, self->native->num_arguments * sizeof *scalars);
  PyThreadState *thread = size >= WORTH_RELEASING_GIL ? PyEval_SaveThread() : NULL;
  const bool ok = mxshim_program_run(self->native, scalars, size, walk, arrays);
  if (thread) PyEval_RestoreThread(thread);
  if (!ok) return PyErr_NoMemory();
  if (!self->gives_tuple) return result_at(self, 0, outputs, scalars);
  PyObject *results = PyTuple_New(PyTuple_GET_SIZE(self->sources));
  for (Py_ssize_t i = 0; results && i < PyTuple_GET_SIZE(results); i++) {
    PyObject *result = result_at(self, i, outputs, scalars);
    if (result) PyTuple_SET_ITEM(results, i, result);
    else Py_CLEAR(results);
  }
  return results;
}

PyObject *program_run_contiguous(const Program *self, const double *arguments, Contiguous *call) {
  const MXShimPass *pass = call->operands.pass = &self->native->main;
  const int in = pass->num_inputs, count = in + pass->num_outputs;
  PyArrayObject **arrays = call->arrays;
  PyObject *result = NULL;
  int ready = 0;
  for (; ready < count; ready++) {
    if (ready >= in && call->num_outputs < 0) {
      arrays[ready] = (PyArrayObject *)array_new(self->dtype, call->ndim, call->shape, 1, NULL);
      if (!arrays[ready]) break;
    } else {
      Py_INCREF(arrays[ready]);
    }
    call->operands.data[ready] = PyArray_DATA(arrays[ready]);
  }
  if (ready == count) {
    result = run(self, arguments, call->size, mxshim_walk_operands, &call->operands, arrays + in);
  }
  while (ready) Py_DECREF(arrays[--ready]);
  return result;
}

/* run(scalars, arrays), two tuples. `arrays` has None for each output to allocate. */
static PyObject *program_run(PyObject *object, PyObject *args) {
  const Program *self = (Program *)object;
  const int in = self->native->main.num_inputs, count = in + self->native->main.num_outputs;
  PyObject *numbers, *given;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &numbers, &PyTuple_Type, &given)) return NULL;
  double arguments[self->native->num_arguments + 1];
  for (int i = 0; i < self->native->num_arguments; i++) {
    PyObject *number = PyTuple_GetItem(numbers, i);
    if (number) arguments[i] = PyFloat_AsDouble(number);
    if (PyErr_Occurred()) return NULL;
  }
  PyArrayObject *arrays[MXSHIM_MAX_OPERANDS];
  PyArray_Descr *dtypes[MXSHIM_MAX_OPERANDS];
  npy_uint32 flags[MXSHIM_MAX_OPERANDS];
  for (int i = 0; i < count; i++) {
    PyObject *array = PyTuple_GetItem(given, i);
    if (!array) return NULL;
    arrays[i] = PyArray_Check(array) ? (PyArrayObject *)array : NULL;
    dtypes[i] = self->dtype;
    flags[i] = NPY_ITER_CONTIG | NPY_ITER_ALIGNED | NPY_ITER_OVERLAP_ASSUME_ELEMENTWISE |
               (i < in ? NPY_ITER_READONLY
                       : NPY_ITER_WRITEONLY | NPY_ITER_ALLOCATE | NPY_ITER_NO_SUBTYPE);
  }
  NpyIter *iterators[MXSHIM_MAX_THREADS];
  iterators[0] = NpyIter_MultiNew(
      count, arrays,
      NPY_ITER_EXTERNAL_LOOP | NPY_ITER_BUFFERED | NPY_ITER_GROWINNER | NPY_ITER_RANGED |
          NPY_ITER_DELAY_BUFALLOC | NPY_ITER_ZEROSIZE_OK | NPY_ITER_COPY_IF_OVERLAP,
      NPY_KEEPORDER, NPY_EQUIV_CASTING, flags, dtypes);
  if (!iterators[0]) return PyErr_Occurred() ? NULL : PyErr_NoMemory(); /* NumPy may set none */
  for (int i = in; i < count; i++) {
    if (!arrays[i]) arrays[i] = NpyIter_GetOperandArray(iterators[0])[i];
  }
  const size_t size = NpyIter_GetIterSize(iterators[0]);
  const int workers = mxshim_program_workers(self->native, size);
  int made = 1;
  while (made < workers && (iterators[made] = NpyIter_Copy(iterators[0]))) made++;
  PyObject *result =
      made == workers ? run(self, arguments, size, walk_iterators, iterators, arrays + in) : NULL;
  while (made) {
    if (!NpyIter_Deallocate(iterators[--made])) Py_CLEAR(result);
  }
  return result;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  unsigned long long address;
  PyObject *dtype, *sources, *full_groups;
  int gives_tuple;
  if (!PyArg_ParseTuple(args, "KO!O!pO!", &address, &PyArrayDescr_Type, &dtype, &PyTuple_Type,
                        &sources, &gives_tuple, &PyTuple_Type, &full_groups)) {
    return NULL;
  }
  Program *self = (Program *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->native = (const MXShimProgram *)address;
  self->dtype = (PyArray_Descr *)Py_NewRef(dtype);
  self->sources = Py_NewRef(sources);
  self->gives_tuple = gives_tuple;
  self->full_groups = Py_NewRef(full_groups);
  return (PyObject *)self;
}

static void program_dealloc(PyObject *object) {
  Py_DECREF(((Program *)object)->dtype);
  Py_DECREF(((Program *)object)->sources);
  Py_DECREF(((Program *)object)->full_groups);
  Py_TYPE(object)->tp_free(object);
}

PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Program",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = program_new,
    .tp_dealloc = program_dealloc,
    .tp_methods = (PyMethodDef[]){{"run", program_run, METH_VARARGS, NULL}, {0}},
};

/* Scalars use pow(), as Python's ** does, since NumPy's loop may round differently. */
static void power_as_python(char **operands, const intptr_t *Py_UNUSED(size),
                            const intptr_t *Py_UNUSED(strides), void *Py_UNUSED(data)) {
  *(double *)operands[2] = pow(*(double *)operands[0], *(double *)operands[1]);
}

PyObject *inner_loop(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *object;
  int index;
  if (!PyArg_ParseTuple(args, "Oi", &object, &index)) return NULL;
  if (object == Py_None) return Py_BuildValue("KK", (uintptr_t)power_as_python, 0ULL);
  const PyUFuncObject *ufunc = (PyUFuncObject *)object;
  return Py_BuildValue("KK", (uintptr_t)ufunc->functions[index],
                       (uintptr_t)(ufunc->data ? ufunc->data[index] : NULL));
}

PyObject *packet_archs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  PyObject *archs = PyDict_New();
  for (int i = 0; archs && mxshim_arch_name(i); i++) {
    PyObject *available = mxshim_arch_available(i) ? Py_True : Py_False;
    if (PyDict_SetItemString(archs, mxshim_arch_name(i), available)) Py_CLEAR(archs);
  }
  return archs;
}
