/* What a call on a GPU adds to a replay: its device, its stream, and memory that outlasts the call.
 * The subclass, mxshim.host.gpu.Launcher, decides what a stream holds and for how long. */
#include "python/ops/ops.h"

/* Functions of CUDA's driver, whose addresses come from mxshim.cuda.driver. Zero is success. */
typedef struct {
  void *context;
  int (*push)(void *context);
  int (*pop)(void **context);
  int (*is_capturing)(void *stream, int *status);
  int (*get_id)(void *stream, unsigned long long *id);
  int (*memset)(uintptr_t address, unsigned char value, size_t size, void *stream);
  int (*record)(void *event, void *stream);
  int (*wait)(void *stream, void *event, unsigned flags);
} Driver;

typedef struct {
  PyObject_HEAD
  Driver driver;
  int (*last_error)(void); /* of the library's own runtime, or NULL */
  PyObject *arguments;     /* keeps the rest alive */
  PyObject *allocators;    /* a tuple, with one for each output */
  PyObject *address_of, *current_stream, *find_stream, *end, *end_on_side_stream;
  PyObject *busy; /* a dict, which is empty while no stream holds anything */
} Launcher;

static PyObject *rng_name, *workspace_name, *begin_name, *fence_name;

static Launcher *launcher_of(const Call *call) { return (Launcher *)call->plan->launcher; }

/* Takes a new reference to an int, or NULL. */
static bool take_address(PyObject *number, void **address) {
  if (!number) return false;
  *address = PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  return *address || !PyErr_Occurred();
}

/* Takes a new reference to an array, or NULL, and passes it on. */
static PyObject *with_address(const Call *call, PyObject *array, void **data) {
  if (array && !take_address(PyObject_CallOneArg(launcher_of(call)->address_of, array), data)) {
    Py_CLEAR(array);
  }
  return array;
}

static bool fail(Plan *plan, const char *method, int error) {
  return succeeded(PyObject_CallMethod(plan->launcher, method, "Oi", plan, error));
}

/* The device must be current. A new stream may get the handle of a destroyed one whose kernels are
 * still running, so the key is its ID. Asking for that would spoil a capture, which is found
 * in another way. The default stream has neither problem. */
static PyObject *current_stream(Plan *plan, void **stream, int *capturing) {
  const Launcher *self = (Launcher *)plan->launcher;
  if (!take_address(PyObject_CallNoArgs(self->current_stream), stream)) return NULL;
  unsigned long long id = -1;
  *capturing = 0;
  int error = *stream ? self->driver.is_capturing(*stream, capturing) : 0;
  if (*stream && !error && !*capturing) error = self->driver.get_id(*stream, &id);
  if (error) return fail(plan, "_driver_failed", error), NULL;
  const long long handle = (intptr_t)*stream;
  if (*capturing) return PyObject_CallMethod(plan->launcher, "_find_capture", "L", handle);
  return PyObject_CallFunction(self->find_stream, "KL", id + 1, handle);
}

/* MXNet's streams were blocking ones, so a kernel may use the default stream beside its own. A
 * framework's side stream need not be, so a launch from there makes a detour through one that is.
 * Unless the library is thread-safe, that is the default stream itself, where no two of its kernels
 * overlap. A captured launch can make no detour, and is watched instead. */

/* Puts the later work of `then` after the work that `first` has so far. The lock keeps other
 * threads from the event, which all of a device's streams share, in between. */
static int order(const Call *call, void *first, void *then) {
  const Driver *driver = &launcher_of(call)->driver;
  int error = 0;
  LOCKED(&LauncherType) {
    error = driver->record(call->fence, first) ?: driver->wait(then, call->fence, 0);
  }
  return error;
}

static bool begin_detour(Call *call) {
  void *blocking = NULL;
  if (!take_address(PyObject_GetAttr(call->stream, fence_name), &call->fence) ||
      (call->plan->native->options.thread_safe &&
       !take_address(PyObject_CallMethod(call->stream, "blocking_stream", NULL), &blocking))) {
    return false;
  }
  const int error = order(call, call->side_stream, call->run.stream = blocking);
  return !error || fail(call->plan, "_driver_failed", error);
}

static bool begin_captured(Call *call) {
  PyObject *arrays = PyList_New(0);
  for (const Operand *each = call->operands; each < call->operands + call->count; each++) {
    /* A copy is a block, which is held anyway, unless it is kept for a backward. */
    if (arrays && (PyList_Append(arrays, each->owner) ||
                   (each->copy && call->keep && PyList_Append(arrays, each->copy)))) {
      Py_CLEAR(arrays);
    }
  }
  const bool ok = arrays && succeeded(PyObject_CallMethod(call->plan->launcher, "_begin_captured",
                                                          "OO", call->stream, arrays));
  Py_XDECREF(arrays);
  return ok;
}

/* Even a kernel that failed may have queued work. */
static bool end_detour_or_watch(Call *call) {
  PyObject *launcher = call->plan->launcher, *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  bool ok = true;
  if (call->capturing) {
    ok = succeeded(PyObject_CallMethod(launcher, "_end_captured", "OO", call->plan, call->stream));
  } else {
    call->driver_error = order(call, call->run.stream, call->side_stream) ?: call->driver_error;
  }
  if (type) PyErr_Restore(type, value, traceback);
  return ok;
}

static int zero(MXShimRun *run, void *data, size_t size) {
  Call *call = (Call *)run;
  return call->driver_error =
             launcher_of(call)->driver.memset((uintptr_t)data, 0, size, run->stream);
}

/* This comes before the device is entered, as PyTorch has its own idea of which one is current. */
NOINLINE PyObject *launch_allocate(Call *call, int output, void **data) {
  PyObject *allocator = PyTuple_GET_ITEM(launcher_of(call)->allocators, output);
  return with_address(call, PyObject_CallNoArgs(allocator), data);
}

NOINLINE bool launch_enter(Call *call) {
  const Driver *driver = &launcher_of(call)->driver;
  const int error = driver->push(driver->context);
  if (error) return fail(call->plan, "_driver_failed", error);
  call->run.zero = zero;
  call->blocks = call->begun = NULL, call->driver_error = 0;
  call->stream = current_stream(call->plan, &call->side_stream, &call->capturing);
  call->run.stream = call->side_stream;
  const bool ok = call->stream && (call->blocks = PyList_New(0)) &&
                  take_address(PyObject_GetAttr(call->stream, rng_name), &call->run.gpu_rng);
  if (!ok) launch_leave(call);
  return ok;
}

/* A copy that is kept for a backward has its own memory. Any other borrows from the stream. */
NOINLINE PyObject *launch_allocate_like(Call *call, PyObject *array, void **data) {
  PyObject *launcher = call->plan->launcher;
  return with_address(call,
                      call->keep ? PyObject_CallMethod(launcher, "_empty_like", "(O)", array)
                                 : PyObject_CallMethod(launcher, "_borrow_like", "OOO",
                                                       call->stream, call->blocks, array),
                      data);
}

NOINLINE PyObject *launch_workspace(Call *call, int size) {
  PyObject *number = PyLong_FromLong(size);
  PyObject *const args[] = {call->plan->launcher, (PyObject *)call->plan, call->stream,
                            call->blocks, number};
  PyObject *address = number ? PyObject_VectorcallMethod(workspace_name, args, 5, NULL) : NULL;
  Py_XDECREF(number);
  if (address && call->side_stream && !call->capturing) {
    /* Since the detour began, another thread may have freed this block with work on it queued. */
    const Driver *driver = &launcher_of(call)->driver;
    void *context;
    const int error = driver->push(driver->context); /* Any thread may be asking. */
    call->driver_error =
        call->driver_error ?: error ?: order(call, call->side_stream, call->run.stream);
    if (!error) driver->pop(&context);
  }
  return address;
}

/* Orders this launch after the state's last one, and gives the state's Owner. */
static bool begin_state(Call *call, PyObject **owner) {
  PyObject *const args[] = {call->plan->launcher, (PyObject *)call->plan, call->stream,
                            call->state ?: Py_None};
  if (!(call->begun = PyObject_VectorcallMethod(begin_name, args, 4, NULL))) return false;
  *owner = PyTuple_GET_ITEM(call->begun, 1);
  return true;
}

NOINLINE bool launch_begin(Call *call, PyObject **owner) {
  if (call->plan->native->op->is_stateful && !begin_state(call, owner)) return false;
  return !call->side_stream || (call->capturing ? begin_captured(call) : begin_detour(call));
}

NOINLINE bool launch_check(Call *call, int status) {
  const Launcher *self = launcher_of(call);
  /* A launch that CUDA refused leaves its error only here, where it must not stay. */
  const int error = self->last_error ? self->last_error() : 0;
  if (call->side_stream && !end_detour_or_watch(call)) return mxshim_fault_clear(), false;
  if (call->driver_error) {
    PyErr_Clear();
    mxshim_fault_clear();
    return fail(call->plan, "_driver_failed", call->driver_error);
  }
  return status || !error || fail(call->plan, "_kernel_failed", error);
}

NOINLINE bool launch_leave(Call *call) {
  const Launcher *self = launcher_of(call);
  bool ok = true;
  if (call->blocks &&
      (call->begun || PyList_GET_SIZE(call->blocks) || PyDict_GET_SIZE(self->busy))) {
    PyObject *state = call->begun ? PyTuple_GET_ITEM(call->begun, 0) : Py_None;
    PyObject *end = call->side_stream ? self->end_on_side_stream : self->end;
    ok = call_finally(end, (PyObject *[]){call->stream, call->blocks, state}, 3);
  }
  /* The driver may call back into Python, through a profiler's hooks. */
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(call->begun);
  Py_XDECREF(call->blocks);
  Py_XDECREF(call->stream);
  void *context;
  self->driver.pop(&context);
  PyErr_Restore(type, value, traceback);
  return ok;
}

/* stream(plan), with the device current. */
static PyObject *launcher_stream(PyObject *self, PyObject *plan) {
  if (!Py_IS_TYPE(plan, &PlanType) || ((Plan *)plan)->launcher != self) {
    return PyErr_BadArgument(), NULL;
  }
  void *stream;
  int capturing;
  return current_stream((Plan *)plan, &stream, &capturing);
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Launcher *self = (Launcher *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->arguments = Py_NewRef(args);
  unsigned long long words[8], last_error;
  if (!intern(&rng_name, "rng") || !intern(&workspace_name, "_workspace") ||
      !intern(&begin_name, "_begin") || !intern(&fence_name, "fence") ||
      !PyArg_ParseTuple(args, "(KKKKKKKK)KO!OOOOOO!", words, words + 1, words + 2, words + 3,
                        words + 4, words + 5, words + 6, words + 7, &last_error, &PyTuple_Type,
                        &self->allocators, &self->address_of, &self->current_stream,
                        &self->find_stream, &self->end, &self->end_on_side_stream, &PyDict_Type,
                        &self->busy)) {
    return Py_DECREF(self), NULL;
  }
  memcpy(&self->driver, words, sizeof self->driver);
  self->last_error = (int (*)(void))last_error;
  return (PyObject *)self;
}

static void launcher_dealloc(PyObject *self) {
  Py_DECREF(((Launcher *)self)->arguments);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = launcher_new,
    .tp_dealloc = launcher_dealloc,
    .tp_methods = (PyMethodDef[]){{"stream", launcher_stream, METH_O, NULL}, {0}},
};
