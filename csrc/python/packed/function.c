/* Packed functions in both directions: one that Python calls, and a closure that calls Python. */
#include "python/packed/packed.h"

#include <stddef.h>

enum { MAX_ARGUMENTS = 1024 };

static bool too_many(Py_ssize_t count) {
  if (count >= 0 && count <= MAX_ARGUMENTS) return false;
  PyErr_Format(PyExc_TypeError, "a packed call takes up to %d arguments, not %zd", MAX_ARGUMENTS,
               count);
  return true;
}

/* Closes an extension value that C only lent for the call, in case Python has kept it. */
static void end_loan(PyObject *object, int code) {
  if (code < MXSHIM_FIRST_EXTENSION) return;
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  Py_XDECREF(PyObject_CallFunction(end_loan_in_python, "O", object));
  PyErr_Restore(type, exception, traceback);
}

static bool give_result(PyObject *object, MXNetValue *result, int *code) {
  MXNetByteArray bytes;
  if (!encode(object, AS_RESULT, result, code, &bytes)) return false;
  if (*code == MXSHIM_STR) bytes = (MXNetByteArray){result->v_str, strlen(result->v_str)};
  else if (*code != MXSHIM_BYTES) return true;
  return !runtime->copy_result(bytes.data, bytes.size, *code, result, code) ||
         PyErr_NoMemory();
}

static bool call_with_gil(PyObject *callable, const MXNetValue *values, const int *codes, int count,
                          MXNetValue *result, int *result_code) {
  if (too_many(count)) return false;
  PyObject *args[count + 1];
  int made = 0;
  while (made < count && (args[made] = decode(values[made], codes[made], made, NULL))) made++;
  PyObject *returned = made == count ? PyObject_Vectorcall(callable, args, count, NULL) : NULL;
  const bool ok = returned && give_result(returned, result, result_code);
  Py_XDECREF(returned);
  while (made--) {
    end_loan(args[made], codes[made]);
    Py_DECREF(args[made]);
  }
  return ok;
}

static int call_closure(void *callable, const MXNetValue *values, const int *codes, int count,
                        MXNetValue *result, int *result_code) {
  MXSHIM_PASS_GATE(open);
  if (!open) return mxshim_fail(MXSHIM_PYTHON_GONE, NULL);
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool ok = call_with_gil(callable, values, codes, count, result, result_code);
  if (!ok) exception_record_current();
  PyGILState_Release(gil);
  return !ok;
}

MXShimFunction *closure_new(PyObject *callable) {
  MXShimFunction *closure =
      runtime->new_function(call_closure, Py_NewRef(callable), release_object);
  if (!closure) mxshim_fault_clear(), PyErr_NoMemory();
  return closure;
}

static PyObject *take_result(Function *self, MXNetValue result, int code, PyObject *const *args,
                             const MXNetValue *values, const int *codes, int count) {
  if (code == MXSHIM_ARGUMENT && result.v_uint64 < (uint64_t)count) {
    return Py_NewRef(args[result.v_uint64]);
  }
  /* A result that is one of the arguments may come with no new reference: our C cannot retain
   * libmxnet's handles, and libmxnet retains none of ours. */
  const bool uncounted = self->foreign ? code >= MXSHIM_NDARRAY
                                       : code == MXSHIM_OBJECT || code == MXSHIM_NDARRAY;
  for (int i = 0; uncounted && i < count; i++) {
    if (codes[i] == code && values[i].v_handle == result.v_handle) return Py_NewRef(args[i]);
  }
  PyObject *object = decode(result, code, AS_RESULT, (PyObject *)self);
  if (code >= MXSHIM_ARRAY) value_release(result, code);
  return object;
}

static PyObject *function_call(PyObject *object, PyObject *const *args, size_t flagged_count,
                               PyObject *keywords) {
  Function *self = (Function *)object;
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (keywords && PyTuple_GET_SIZE(keywords)) {
    return PyErr_Format(PyExc_TypeError, "a packed function takes no keyword arguments");
  }
  if (too_many(count)) return NULL;
  MXNetValue values[count + 1], result;
  MXNetByteArray bytes[count + 1];
  int codes[count + 1], held[count + 1], code, made = 0;
  for (; made < count; made++) {
    if (!encode(args[made], made, values + made, held + made, bytes + made)) break;
    codes[made] = held[made] < 0 ? ~held[made] : held[made];
  }
  PyObject *returned = NULL;
  if (made == count) {
    PyThreadState *released = self->release_gil ? PyEval_SaveThread() : NULL;
    const int status = runtime->call(self->native, values, codes, count, &result, &code);
    if (released) PyEval_RestoreThread(released);
    returned = status ? raise_fault(object)
                      : take_result(self, result, code, args, values, codes, count);
  }
  while (made--) {
    if (held[made] >= MXSHIM_ARRAY) value_release(values[made], held[made]);
  }
  return returned;
}

static PyObject *foreign_call(PyObject *object, PyObject *const *args, size_t flagged_count,
                              PyObject *keywords) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  Py_ssize_t plain = 0;
  while (plain < count && libmxnet_takes(args[plain])) plain++;
  if (plain == count) return function_call(object, args, count, keywords);
  PyObject *converted = libmxnet_arguments(object, args, count);
  if (!converted) return NULL;
  PyObject *result = function_call(object, PySequence_Fast_ITEMS(converted), count, keywords);
  Py_DECREF(converted);
  return result;
}

PyObject *function_wrap(PyTypeObject *type, MXShimFunction *native) {
  Function *self = (Function *)alloc_vectorcallable(type);
  if (!self) return value_release((MXNetValue){.v_handle = native}, MXSHIM_FUNCTION), NULL;
  self->vectorcall = function_call;
  self->native = native, self->release_gil = true;
  if (native->call == call_closure) self->callable = Py_NewRef((PyObject *)native->self);
  return (PyObject *)self;
}

/* Function(callable), or Function(address, foreign) to take over a reference. */
static PyObject *function_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  PyObject *target;
  int foreign = -1;
  if (!PyArg_ParseTuple(args, "O|p", &target, &foreign)) return NULL;
  MXShimFunction *native = foreign < 0 ? closure_new(target) : PyLong_AsVoidPtr(target);
  if (native && foreign > 0) native = libmxnet_guard(native);
  if (!native) return PyErr_Occurred() ? NULL : PyErr_NoMemory();
  Function *self = (Function *)function_wrap(type, native);
  if (self && foreign > 0) self->foreign = true, self->vectorcall = foreign_call;
  return (PyObject *)self;
}

/* The callable has one reference from this object and one from the closure. While nothing else
 * holds the closure, both are reported, so that a cycle through the callable can be collected. If C
 * retains the closure during a collection, the first visit still keeps the callable alive. */
static int function_traverse(PyObject *object, visitproc visit, void *arg) {
  Function *self = (Function *)object;
  Py_VISIT(self->callable);
  if (self->callable &&
      __atomic_load_n(&MXSHIM_SHARED(self->native)->references, __ATOMIC_ACQUIRE) == 1) {
    Py_VISIT(self->callable);
  }
  return 0;
}

static void function_dealloc(PyObject *object) {
  Function *self = (Function *)object;
  PyObject_GC_UnTrack(self);
  value_release((MXNetValue){.v_handle = self->native}, MXSHIM_FUNCTION);
  Py_XDECREF(self->callable);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *function_address(PyObject *self, void *Py_UNUSED(closure)) {
  return PyLong_FromVoidPtr(((Function *)self)->native);
}

PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Function",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_HAVE_GC,
    .tp_vectorcall_offset = offsetof(Function, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = function_new,
    .tp_traverse = function_traverse,
    .tp_dealloc = function_dealloc,
    .tp_getset = (PyGetSetDef[]){{.name = "address", .get = function_address}, {0}},
    .tp_members = (PyMemberDef[]){
        {"release_gil", T_BOOL, offsetof(Function, release_gil), 0, NULL}, {0},
    },
};
