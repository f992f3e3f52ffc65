/* What the files of the vectorcall module share. */
#ifndef MXSHIM_PYTHON_FASTCALL_H_
#define MXSHIM_PYTHON_FASTCALL_H_

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mxshim_numpy_api
#ifndef MXSHIM_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "host/internal.h"

/* calls.c */
/* Has `subject._fail()` raise the exception for this thread's fault. */
PyObject *raise_fault(PyObject *subject);
PyObject *tuple_of(PyObject *const *items, Py_ssize_t count);
PyObject *dict_of(PyObject *keywords, PyObject *const *values);
/* Makes the call even if an exception is set, which then stands. True if none is set after it. */
bool call_finally(PyObject *function, PyObject *const *args, size_t count);
/* Calls `self.method(args, kwargs)`, with `last` after them unless it is NULL. */
PyObject *call_with_arguments(PyObject *self, const char *method, PyObject *last,
                              PyObject *const *args, Py_ssize_t num_positional, PyObject *keywords);
PyObject *alloc_vectorcallable(PyTypeObject *type);
PyObject *use_vectorcall(PyObject *module, PyObject *type);
PyObject *defer_reference_count(PyObject *module, PyObject *object);
#define NOINLINE __attribute__((noinline)) /* for what most calls skip */
#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

/* Drops the result of a call, and tells whether there was one. */
static inline bool succeeded(PyObject *result) {
  Py_XDECREF(result);
  return result != NULL;
}

/* Calls `test` with one argument or none, and gives 1, 0, or -1 for an exception. NULL is false. */
static inline int holds(PyObject *test, PyObject *argument) {
  if (!test) return 0;
  /* Most tests are C functions that take less time than the interpreter's way to them. */
  const int convention = argument ? METH_O : METH_NOARGS;
  PyObject *answer = PyCFunction_CheckExact(test) && PyCFunction_GET_FLAGS(test) == convention
                         ? PyCFunction_GET_FUNCTION(test)(PyCFunction_GET_SELF(test), argument)
                         : PyObject_Vectorcall(test, &argument, argument != NULL, NULL);
  const int truth = answer == Py_False ? 0 : answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(answer);
  return truth;
}

/* Sets `*name` once, even if threads race to. */
static inline bool intern(PyObject **name, const char *text) {
  if (MXSHIM_USUALLY(__atomic_load_n(name, __ATOMIC_ACQUIRE))) return true;
  PyObject *unset = NULL, *made = PyUnicode_InternFromString(text);
  if (made) __atomic_compare_exchange_n(name, &unset, made, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return made != NULL;
}

/* Declares a list that lasts for the scope. A long one is on the heap, as a call may have thousands
 * of tensors on a small stack. It is NULL, with an exception set, when out of memory. */
#define SCRATCH(type, name, count)                                                 \
  type name##_on_stack[16];                                                        \
  __attribute__((cleanup(free_scratch))) void *name##_on_heap = NULL;              \
  type *const name = MXSHIM_RARELY((count) > 16)                                   \
                         ? (name##_on_heap = heap_scratch((count) * sizeof(type))) \
                         : name##_on_stack

static inline void *heap_scratch(size_t size) { return malloc(size) ?: PyErr_NoMemory(); }

static inline void free_scratch(void **list) {
  if (MXSHIM_RARELY(*list)) free(*list);
}

/* owner.c */
typedef struct {
  PyObject_HEAD
  MXShimOwner *native;
  PyObject *maker; /* what it depends on, and what words its faults */
} Owner;
extern PyTypeObject OwnerType;
PyObject *owner_wrap(MXShimOwner *native, PyObject *maker);
PyObject *own(PyObject *module, PyObject *args);

/* arrays.c */
bool make_recycler(void);
/* With `zeroed`, the array gets zeros if they are free, and `*zeroed` says if it did. */
PyObject *array_new(PyArray_Descr *dtype, int ndim, const npy_intp *shape, size_t alignment,
                    bool *zeroed);
PyObject *array_for_python(PyObject *module, PyObject *args);
PyObject *data_address(PyObject *module, PyObject *array);

/* exception.c. `release_object` drops a reference from any thread, through the gate. */
void release_object(void *object);
PyObject *exception_record(PyObject *module, PyObject *exception);
void exception_record_current(void);
/* These two move the exception that is being raised out of the interpreter, and back. */
PyObject *exception_take(void);
void exception_restore(PyObject *exception);
PyObject *exception_of_fault(PyObject *module, PyObject *arguments);

/* namespace.c */
extern PyTypeObject NamespaceType;

/* ops/ */
bool add_ops(PyObject *module);

/* provider/ */
bool add_provider(PyObject *module);
bool takes_training_keyword(const MXShimOp *op); /* whether a call on its state may pass one */
/* A Python operator's definition, borrowed, if it asks to hear of recorded calls, or NULL. */
PyObject *listener_of(const MXShimOp *op);

/* xla/ */
bool add_xla(PyObject *module);

/* packed/ */
extern PyTypeObject FunctionType;
PyObject *packed_bind(PyObject *module, PyObject *args);
PyObject *packed_share(PyObject *module, PyObject *args);
PyObject *object_at(PyObject *module, PyObject *address);

/* packet/. `inner_loop(ufunc, index)` gives C's pow() for None. */
extern PyTypeObject ProgramType, KernelType;
PyObject *inner_loop(PyObject *module, PyObject *args);
PyObject *packet_archs(PyObject *module, PyObject *arguments);

#endif
