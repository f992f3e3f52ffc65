/* The base of a packet kernel. A call on numbers and contiguous arrays replays the program that
 * Python gives for it from `self._compiled(keywords, ...)`, with the fields of its Form, while that
 * program's watches hold. Any other call goes to `self._call(args, kwargs)`. */
#include "python/packet/program.h"

#include <numpy/arrayscalars.h>
#include <stddef.h>

#include "python/threads.h"

enum { MAX_ARGUMENTS = 64 };

typedef struct {
  uint64_t scalar_bits;
  int64_t axes_bits; /* clear for each 0-d array */
  int item_size, num_arguments;
} Form;

/* A memo is a tuple: the three items of a `_Compiled`, and then the call that it was given for. */
enum { PROGRAM, WATCHES, KINDS, KEYWORDS, FORM };

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PER_LANE(PyObject *memo;) last[NUM_LANES];
} Kernel;

typedef struct {
  Form form;
  PyObject *values[MAX_ARGUMENTS]; /* all but out= */
  double scalars[MAX_ARGUMENTS];
  Contiguous layout;
} Call;

static PyObject *out_keyword;

static bool read_call(Call *call, PyObject *const *args, Py_ssize_t positional,
                      PyObject *keywords) {
  const Py_ssize_t count = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  if (count > MAX_ARGUMENTS) return false;
  Contiguous *layout = &call->layout;
  call->form = (Form){.axes_bits = -1};
  layout->num_inputs = 0;
  layout->num_outputs = -1;
  PyObject *out = Py_None;
  double *scalar = call->scalars;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *value = args[i];
    PyObject *name = i < positional ? NULL : PyTuple_GET_ITEM(keywords, i - positional);
    if (name && !PyUnicode_Compare(name, out_keyword)) {
      out = value;
      continue;
    }
    call->values[call->form.num_arguments] = value;
    const uint64_t bit = 1ULL << call->form.num_arguments++;
    int overflow = 0;
    if (PyArray_CheckExact(value)) {
      if (layout->num_inputs == MXSHIM_MAX_OPERANDS) return false;
      layout->arrays[layout->num_inputs++] = (PyArrayObject *)value;
      if (!PyArray_NDIM((PyArrayObject *)value)) call->form.axes_bits ^= bit;
      continue;
    }
    if (PyFloat_Check(value)) *scalar++ = PyFloat_AS_DOUBLE(value);
    else if (PyLong_Check(value)) *scalar++ = PyLong_AsLongAndOverflow(value, &overflow);
    else if (Py_IS_TYPE(value, &PyFloatArrType_Type)) *scalar++ = PyArrayScalar_VAL(value, Float);
    else return false;
    if (overflow) return false;
    call->form.scalar_bits |= bit;
  }
  if (!layout->num_inputs || !read_inputs(layout)) return false;
  call->form.item_size = PyArray_ITEMSIZE(layout->arrays[0]);
  return out == Py_None || read_outputs(layout, out);
}

/* What `is` and `isinstance` can tell about an argument: it is True, it is False, it is the array
 * at ~kind over again, or else its class. */
static PyObject *kind_of(PyObject *const *values, Py_ssize_t index) {
  PyObject *value = values[index];
  if (PyBool_Check(value)) return Py_NewRef(value);
  for (Py_ssize_t i = 0; PyArray_Check(value) && i < index; i++) {
    if (values[i] == value) return PyLong_FromSsize_t(~i);
  }
  return Py_NewRef((PyObject *)Py_TYPE(value));
}

static PyObject *kernel_kinds(PyObject *Py_UNUSED(self), PyObject *const *values,
                              Py_ssize_t count) {
  PyObject *kinds = PyTuple_New(count);
  for (Py_ssize_t i = 0; kinds && i < count; i++) {
    PyObject *kind = kind_of(values, i);
    if (kind) PyTuple_SET_ITEM(kinds, i, kind);
    else Py_CLEAR(kinds);
  }
  return kinds;
}

/* A call with * or ** makes a new tuple of the same names each time. */
static bool are_same_names(PyObject *ours, PyObject *theirs) {
  if (ours == theirs) return true;
  if (ours == Py_None || theirs == Py_None) return false;
  const Py_ssize_t count = PyTuple_GET_SIZE(ours);
  return count == PyTuple_GET_SIZE(theirs) &&
         !memcmp(&PyTuple_GET_ITEM(ours, 0), &PyTuple_GET_ITEM(theirs, 0), count * sizeof ours);
}

/* Gives 1, 0, or -1 for an exception. */
static int memo_fits(PyObject *memo, const Call *call, PyObject *names) {
  if (!are_same_names(PyTuple_GET_ITEM(memo, KEYWORDS), names) ||
      memcmp(&call->form, PyBytes_AS_STRING(PyTuple_GET_ITEM(memo, FORM)), sizeof(Form))) {
    return 0;
  }
  if (PyTuple_GET_ITEM(memo, KINDS) == Py_None) return 1;
  PyObject *kinds = kernel_kinds(NULL, call->values, call->form.num_arguments);
  if (!kinds) return -1;
  const int same = PyObject_RichCompareBool(kinds, PyTuple_GET_ITEM(memo, KINDS), Py_EQ);
  Py_DECREF(kinds);
  return same;
}

NOINLINE static PyObject *new_memo(PyObject *self, const Call *call, PyObject *names) {
  const Form *form = &call->form;
  PyObject *kinds = kernel_kinds(NULL, call->values, form->num_arguments);
  if (!kinds) return NULL;
  PyObject *compiled = PyObject_CallMethod(
      self, "_compiled", "OKLiO", names, (unsigned long long)form->scalar_bits,
      (long long)form->axes_bits, form->item_size, kinds);
  Py_DECREF(kinds);
  if (!compiled) return NULL;
  PyObject *memo = Py_BuildValue(
      "OOOOy#", PyTuple_GET_ITEM(compiled, PROGRAM), PyTuple_GET_ITEM(compiled, WATCHES),
      PyTuple_GET_ITEM(compiled, KINDS), names, form, (Py_ssize_t)sizeof *form);
  Py_DECREF(compiled);
  return memo;
}

static bool needs_no_check(const Program *program, const Contiguous *layout) {
  for (Py_ssize_t i = 0; layout->smaller && i < PyTuple_GET_SIZE(program->full_groups); i++) {
    const uint32_t group = PyLong_AsUnsignedLong(PyTuple_GET_ITEM(program->full_groups, i));
    if (!(group & ~layout->smaller)) return false;
  }
  return layout->num_outputs < 0 || layout->num_outputs == program->native->main.num_outputs;
}

static PyObject *dispatch(PyObject *self, PyObject *const *args, size_t flagged_count,
                          PyObject *keywords) {
  const Py_ssize_t positional = PyVectorcall_NARGS(flagged_count);
  PyObject *names = keywords ? keywords : Py_None, *result = NULL;
  PyObject **slot = &((Kernel *)self)->last[this_lane()].memo, *memo = slot_take(slot);
  if (memo) slot_put(slot, Py_NewRef(memo)); /* Others may use it during this call. */
  int fits = memo ? watches_hold(PyTuple_GET_ITEM(memo, WATCHES)) : 0;
  Call call;
  /* Python may change the arrays, so they are read again whenever it has run. */
  while (fits >= 0) {
    const bool is_read = read_call(&call, args, positional, keywords);
    if (is_read && fits && (fits = memo_fits(memo, &call, names)) < 0) break;
    if (is_read && !fits) {
      Py_XSETREF(memo, new_memo(self, &call, names));
      if (memo) slot_put(slot, Py_NewRef(memo));
      fits = memo ? 1 : -1;
      continue;
    }
    const Program *program = is_read ? (Program *)PyTuple_GET_ITEM(memo, PROGRAM) : NULL;
    result = program && needs_no_check(program, &call.layout)
                 ? program_run_contiguous(program, call.scalars, &call.layout)
                 : call_with_arguments(self, "_call", NULL, args, positional, keywords);
    break;
  }
  Py_XDECREF(memo);
  return result;
}

static PyObject *kernel_watches_hold(PyObject *Py_UNUSED(self), PyObject *watches) {
  const int hold = watches_hold(watches);
  return hold < 0 ? NULL : PyBool_FromLong(hold);
}

static PyObject *kernel_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                            PyObject *Py_UNUSED(kwargs)) {
  if (!intern(&out_keyword, "out")) return NULL;
  Kernel *self = (Kernel *)alloc_vectorcallable(type);
  if (self) self->vectorcall = dispatch;
  return (PyObject *)self;
}

/* The watches hold the function's globals, which usually hold the kernel. */
static int kernel_traverse(PyObject *object, visitproc visit, void *arg) {
  for (int i = 0; i < NUM_LANES; i++) Py_VISIT(((Kernel *)object)->last[i].memo);
  return 0;
}

static int kernel_clear(PyObject *object) {
  for (int i = 0; i < NUM_LANES; i++) Py_CLEAR(((Kernel *)object)->last[i].memo);
  return 0;
}

static void kernel_dealloc(PyObject *object) {
  PyObject_GC_UnTrack(object);
  kernel_clear(object);
  Py_TYPE(object)->tp_free(object);
}

PyTypeObject KernelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Kernel",
    .tp_basicsize = sizeof(Kernel),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_HAVE_GC,
    .tp_vectorcall_offset = offsetof(Kernel, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = kernel_new,
    .tp_traverse = kernel_traverse,
    .tp_clear = kernel_clear,
    .tp_dealloc = kernel_dealloc,
    .tp_methods = (PyMethodDef[]){{"_watches_hold", kernel_watches_hold, METH_O, NULL},
                                  {"_kinds", FASTCALL(kernel_kinds), NULL},
                                  {0}},
};
