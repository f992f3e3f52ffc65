/* Running operators that are written in Python. A `kernel` is a mxshim.provider.methods.Methods.
 *
 * An operator may keep an array, or a view of one, for as long as it likes. Under our host each
 * array therefore holds the caller's own. Any other host frees its memory when it likes, so there
 * the operator works on copies. */
#include "python/ops/ops.h"

#include "provider/provider.h"

enum { FORWARD, BACKWARD, DESTROY, MUTATED, COLLECT };

/* Two functions from (token, attribute texts) to a kernel. */
static PyObject *create_kernel, *stateless_kernel;

static PyObject *ask_for_kernel(PyObject *function, const MXShimRequest *request) {
  PyObject *texts = PyTuple_New(2 * request->count);
  for (int i = 0; texts && i < 2 * request->count; i++) {
    PyObject *text = PyBytes_FromString((i % 2 ? request->values : request->keys)[i / 2]);
    if (text) PyTuple_SET_ITEM(texts, i, text);
    else Py_CLEAR(texts);
  }
  PyObject *token = texts ? PyLong_FromVoidPtr(request->token) : NULL;
  PyObject *kernel = token ? PyObject_CallFunctionObjArgs(function, token, texts, NULL) : NULL;
  Py_XDECREF(token);
  Py_XDECREF(texts);
  return kernel;
}

/* Tensors are numbered through the inputs and on into the outputs. */
static const MXShimTensors *side_of(const MXShimWork *work, int *index) {
  if (*index < work->inputs.count) return &work->inputs;
  *index -= work->inputs.count;
  return &work->outputs;
}

static PyObject *holder_of(const MXShimWork *work, int position, void *data) {
  const MXShimRun *run = work->run;
  const bool known = run && run->holders && position < run->num_holders;
  return known && run->data[position] == data ? run->holders[position] : NULL;
}

static PyObject *array_for(const MXShimWork *work, int position, bool writable) {
  int i = position;
  const MXShimTensors *side = side_of(work, &i);
  if ((unsigned)side->dtypes[i] >= MXSHIM_NUM_DTYPES) return PyErr_BadArgument(), NULL;
  PyArray_Descr *dtype = dtypes[side->dtypes[i]];
  PyObject *holder = holder_of(work, position, side->data[i]);
  PyArrayObject *array = (PyArrayObject *)PyArray_NewFromDescr(
      &PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), side->ndims[i], side->shapes[i], NULL,
      holder ? side->data[i] : NULL, holder ? NPY_ARRAY_CARRAY : 0, NULL);
  if (!array) return NULL;
  if (holder) {
    if (PyArray_SetBaseObject(array, Py_NewRef(holder))) return Py_DECREF(array), NULL;
  } else if (side == &work->outputs) {
    memset(PyArray_DATA(array), 0, PyArray_NBYTES(array));
  } else if (PyArray_SIZE(array)) {
    memcpy(PyArray_DATA(array), side->data[i], PyArray_NBYTES(array));
  }
  if (!writable) PyArray_CLEARFLAGS(array, NPY_ARRAY_WRITEABLE);
  return (PyObject *)array;
}

static bool write_back(const MXShimWork *work, int position, PyArrayObject *array, size_t size) {
  int i = position;
  void *data = side_of(work, &i)->data[i];
  if (holder_of(work, position, data) || !size) return true;
  if ((size_t)PyArray_NBYTES(array) != size) {
    PyErr_SetString(PyExc_ValueError, "an operator must not resize its arrays");
    return false;
  }
  memcpy(data, PyArray_DATA(array), size);
  return true;
}

static PyObject *list_of(PyObject *const *items, int count) {
  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++) PyList_SET_ITEM(list, i, Py_NewRef(items[i]));
  return list;
}

static bool still_holds(PyObject *list, PyObject *const *items, int count) {
  return PyList_GET_SIZE(list) == count &&
         (!count || !memcmp(PySequence_Fast_ITEMS(list), items, count * sizeof *items));
}

/* Calls forward(inputs, outputs) or backward(out_grads, inputs, outputs, in_grads). If that does
 * anything but write into its arrays, Python sorts it out. */
static bool call_method(PyObject *kernel, const MXShimWork *work, PyObject *const *arrays) {
  const int in = work->inputs.count, out = work->outputs.count, grads = (in - out) / 2;
  const int *sizes = work->is_forward ? (int[]){in, out} : (int[]){grads, out, grads, out};
  const int num_lists = work->is_forward ? 2 : 4;
  PyObject *lists[4] = {0}, *result = NULL;
  bool ok = true;
  for (int i = 0, start = 0; ok && i < num_lists; start += sizes[i++]) {
    ok = (lists[i] = list_of(arrays + start, sizes[i]));
  }
  if (ok) {
    PyObject *method = PyTuple_GET_ITEM(kernel, work->is_forward ? FORWARD : BACKWARD);
    result = PyObject_Vectorcall(method, lists, num_lists, NULL);
  }
  if (result && !(result == Py_None && still_holds(lists[num_lists - 1], arrays + in, out) &&
                  still_holds(lists[0], arrays, sizes[0]))) {
    PyObject *given = tuple_of(arrays, in + out);
    Py_SETREF(result, !given ? NULL
                             : PyObject_CallFunctionObjArgs(
                                   PyTuple_GET_ITEM(kernel, COLLECT), result, given,
                                   work->is_forward ? lists[0] : Py_None, lists[num_lists - 1],
                                   NULL));
    Py_XDECREF(given);
  }
  for (int i = 0; i < num_lists; i++) Py_XDECREF(lists[i]);
  Py_XDECREF(result);
  return result != NULL;
}

static bool run_with_gil(PyObject *kernel, const MXShimWork *work) {
  const int in = work->inputs.count, count = in + work->outputs.count;
  PyObject *mutated = PyTuple_GET_ITEM(kernel, MUTATED);
  const int num_flags = work->is_forward ? PyBytes_GET_SIZE(mutated) : 0;
  SCRATCH(PyObject *, arrays, count);
  SCRATCH(size_t, written, count);
  if (!arrays || !written) return false;
  if (Py_EnterRecursiveCall(" in an operator")) return false; /* C's frames are large. */
  int made = 0;
  for (; made < count; made++) {
    const bool writable = made >= in || (made < num_flags && PyBytes_AS_STRING(mutated)[made]);
    if (!(arrays[made] = array_for(work, made, writable))) break;
    written[made] = writable ? PyArray_NBYTES((PyArrayObject *)arrays[made]) : 0;
  }
  bool ok = made == count && call_method(kernel, work, arrays);
  for (int i = 0; i < made; i++) {
    PyArrayObject *array = (PyArrayObject *)arrays[i];
    ok = ok && write_back(work, i, array, written[i]);
    PyArray_CLEARFLAGS(array, NPY_ARRAY_WRITEABLE); /* A kept array is the caller's now. */
    Py_DECREF(array);
  }
  Py_LeaveRecursiveCall();
  return ok;
}

static int finish(bool ok, PyGILState_STATE gil) {
  if (!ok) exception_record_current();
  PyGILState_Release(gil);
  return ok;
}

static int run(void *kernel, const MXShimWork *work) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  return finish(run_with_gil(kernel, work), gil);
}

static int run_stateless(const MXShimRequest *request, const MXShimWork *work) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *kernel = ask_for_kernel(stateless_kernel, request);
  const bool ok = kernel && run_with_gil(kernel, work);
  Py_XDECREF(kernel);
  return finish(ok, gil);
}

static void *create(const MXShimRequest *request) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *kernel = ask_for_kernel(create_kernel, request);
  finish(kernel != NULL, gil);
  return kernel;
}

static void destroy(void *kernel) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  const MXShimFault earlier = mxshim_fault_take(); /* destroy() may call operators that fail */
  PyObject *method = PyTuple_GET_ITEM(kernel, DESTROY), *result = PyObject_CallNoArgs(method);
  if (!result) PyErr_WriteUnraisable(method);
  Py_XDECREF(result);
  Py_DECREF((PyObject *)kernel);
  mxshim_fault_set(earlier);
  PyGILState_Release(gil);
}

PyObject *serve(PyObject *Py_UNUSED(module), PyObject *args) {
  static const MXShimKernelRunner runner = {create, run, run_stateless, destroy};
  if (!PyArg_ParseTuple(args, "OO", &create_kernel, &stateless_kernel)) return NULL;
  Py_INCREF(args); /* The tuple is never released, so the functions in it stay alive. */
  return PyLong_FromVoidPtr((void *)&runner);
}
