/* The base of a packet kernel. A call on numbers and flat arrays replays the program that Python
 * gives for it from `self._program(keywords, scalar_bits, item_size, num_arguments)`. Any other
 * call goes to `self._call(args, kwargs)`. */
#include "python/packet/program.h"

#include <numpy/arrayscalars.h>
#include <stddef.h>

typedef struct {
  uint64_t scalar_bits;
  int item_size, num_arguments;
} Form;

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  Form last_form;
  PyObject *last_keywords, *last_program;
} Kernel;

typedef struct {
  Form form;
  double scalars[64];
  PyArrayObject *arrays[2 * MXSHIM_MAX_OPERANDS];
  int num_inputs, num_outputs; /* the latter is -1 without out= */
} Call;

static PyObject *out_keyword;

static bool is_flat_like(PyObject *object, PyArrayObject *first) {
  PyArrayObject *array = (PyArrayObject *)object;
  return PyArray_CheckExact(object) && PyArray_ISCARRAY_RO(array) &&
         (array == first ||
          (PyArray_TYPE(array) == PyArray_TYPE(first) && PyArray_SAMESHAPE(array, first)));
}

static bool read_outputs(Call *call, PyObject *out) {
  const bool several = PyTuple_CheckExact(out);
  const Py_ssize_t count = several ? PyTuple_GET_SIZE(out) : 1;
  if (count > MXSHIM_MAX_OPERANDS) return false;
  const size_t size = PyArray_SIZE(call->arrays[0]) * call->form.item_size;
  for (call->num_outputs = 0; call->num_outputs < count; call->num_outputs++) {
    PyObject *object = several ? PyTuple_GET_ITEM(out, call->num_outputs) : out;
    PyArrayObject *array = (PyArrayObject *)object;
    if (!is_flat_like(object, call->arrays[0]) || !PyArray_ISWRITEABLE(array)) return false;
    const int position = call->num_inputs + call->num_outputs;
    for (int i = 0; i < position; i++) {
      const intptr_t other = (intptr_t)PyArray_DATA(call->arrays[i]);
      const size_t gap = labs((intptr_t)PyArray_DATA(array) - other);
      if (gap < size && (gap || i >= call->num_inputs)) return false; /* in place is fine */
    }
    call->arrays[position] = array;
  }
  return true;
}

static bool read_call(Call *call, PyObject *const *args, Py_ssize_t positional,
                      PyObject *keywords) {
  const Py_ssize_t count = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  if (count > 64) return false;
  call->form = (Form){0};
  call->num_inputs = 0;
  call->num_outputs = -1;
  PyObject *out = Py_None;
  double *scalar = call->scalars;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *value = args[i];
    PyObject *name = i < positional ? NULL : PyTuple_GET_ITEM(keywords, i - positional);
    if (name && !PyUnicode_Compare(name, out_keyword)) {
      out = value;
      continue;
    }
    const uint64_t bit = 1ULL << call->form.num_arguments++;
    int overflow = 0;
    if (PyArray_CheckExact(value)) {
      if (call->num_inputs == MXSHIM_MAX_OPERANDS) return false;
      call->arrays[call->num_inputs++] = (PyArrayObject *)value;
      if (!is_flat_like(value, call->arrays[0])) return false;
      continue;
    }
    if (PyFloat_Check(value)) *scalar++ = PyFloat_AS_DOUBLE(value);
    else if (PyLong_Check(value)) *scalar++ = PyLong_AsLongAndOverflow(value, &overflow);
    else if (Py_IS_TYPE(value, &PyFloatArrType_Type)) *scalar++ = PyArrayScalar_VAL(value, Float);
    else return false;
    if (overflow) return false;
    call->form.scalar_bits |= bit;
  }
  if (!call->num_inputs) return false;
  const int type = PyArray_TYPE(call->arrays[0]);
  call->form.item_size = type == NPY_FLOAT ? 4 : type == NPY_DOUBLE ? 8 : 0;
  return call->form.item_size && (out == Py_None || read_outputs(call, out));
}

static PyObject *dispatch(PyObject *object, PyObject *const *args, size_t flagged_count,
                          PyObject *keywords) {
  Kernel *self = (Kernel *)object;
  const Py_ssize_t positional = PyVectorcall_NARGS(flagged_count);
  Call call;
  if (read_call(&call, args, positional, keywords)) {
    PyObject *names = keywords ? keywords : Py_None;
    if (names != self->last_keywords || memcmp(&call.form, &self->last_form, sizeof(Form))) {
      const Form form = call.form;
      PyObject *found = PyObject_CallMethod(object, "_program", "OKii", names, form.scalar_bits,
                                            form.item_size, form.num_arguments);
      if (!found) return NULL;
      self->last_form = form;
      Py_XSETREF(self->last_keywords, Py_NewRef(names));
      Py_XSETREF(self->last_program, found);
      return dispatch(object, args, flagged_count, keywords); /* tracing may change the arrays */
    }
    Program *program = (Program *)self->last_program;
    if (call.num_outputs < 0 || call.num_outputs == program->native->main.num_outputs) {
      Py_INCREF(program);
      PyObject *result = program_run_flat(program, call.scalars, call.arrays, call.num_outputs < 0);
      Py_DECREF(program);
      return result;
    }
  }
  return call_with_arguments(object, "_call", NULL, args, positional, keywords);
}

static PyObject *kernel_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                            PyObject *Py_UNUSED(kwargs)) {
  if (!intern(&out_keyword, "out")) return NULL;
  Kernel *self = (Kernel *)alloc_vectorcallable(type);
  if (self) self->vectorcall = dispatch;
  return (PyObject *)self;
}

static void kernel_dealloc(PyObject *object) {
  Py_XDECREF(((Kernel *)object)->last_keywords);
  Py_XDECREF(((Kernel *)object)->last_program);
  Py_TYPE(object)->tp_free(object);
}

PyTypeObject KernelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Kernel",
    .tp_basicsize = sizeof(Kernel),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Kernel, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = kernel_new,
    .tp_dealloc = kernel_dealloc,
};
