/* Replaying a plan on a CUDA stream, on arrays that a kernel can use where they lie. What must
 * outlast the call is up to the methods of the subclass, mxshim.host.launch.Launch. */
#include "python/fastcall.h"

/* Functions of CUDA's driver, whose addresses come from mxshim.cuda.driver. Zero is success. */
typedef struct {
  void *context;
  int (*push)(void *context);
  int (*pop)(void **context);
  int (*is_capturing)(void *stream, int *status);
  int (*get_id)(void *stream, unsigned long long *id);
  int (*memset)(uintptr_t address, unsigned char value, size_t size, void *stream);
} Driver;

typedef struct {
  PyObject_HEAD
  Plan *plan;
  Driver driver;
  int (*last_error)(void); /* of the library's own runtime, or NULL */
  int stateful;
  PyObject *allocators; /* a tuple, with one for each output */
  PyObject *address_of, *current_stream, *find_lane, *end;
  PyObject *busy; /* a dict, which is empty while no lane holds anything */
} Launch;

typedef struct {
  Request request;
  Launch *launch;
  PyObject *lane, *blocks;
  int driver_error;
} Call;

static PyObject *random_name, *workspace_name, *begin_name;

/* Takes a new reference to an int, or NULL. */
static bool take_address(PyObject *number, void **address) {
  if (!number) return false;
  *address = PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  return *address || !PyErr_Occurred();
}

static PyObject *fail(Launch *self, const char *method, int error) {
  Py_XDECREF(PyObject_CallMethod((PyObject *)self, method, "i", error));
  return NULL;
}

/* With the device current. A new stream may get the handle of a destroyed one whose kernels are
 * still running, so the key is its ID. Asking for that would spoil a capture, whose key is
 * negative instead. The default stream has neither problem. */
static PyObject *current_lane(Launch *self, void **stream) {
  if (!take_address(PyObject_CallNoArgs(self->current_stream), stream)) return NULL;
  unsigned long long id = -1;
  int capturing = 0, error = *stream ? self->driver.is_capturing(*stream, &capturing) : 0;
  if (*stream && !error && !capturing) error = self->driver.get_id(*stream, &id);
  if (error) return fail(self, "_driver_failed", error);
  const long long handle = (intptr_t)*stream, key = capturing ? -handle : (long long)(id + 1);
  return PyObject_CallFunction(self->find_lane, "LL", key, handle);
}

static int zero(MXShimExtras *extras, void *data, size_t size) {
  Call *call = (Call *)extras;
  if (!size) return 0;
  return call->driver_error = call->launch->driver.memset((uintptr_t)data, 0, size, extras->stream);
}

static PyObject *ask(Request *request, int service, const int *numbers) {
  Call *call = (Call *)request;
  if (service != MXSHIM_ALLOC_GPU) Py_RETURN_NONE;
  PyObject *size = PyLong_FromLong(numbers[0]);
  if (!size) return NULL;
  PyObject *const args[] = {(PyObject *)call->launch, call->lane, call->blocks, size};
  PyObject *answer = PyObject_VectorcallMethod(workspace_name, args, 4, NULL);
  Py_DECREF(size);
  return answer;
}

static bool invoke(Call *call, PyObject *state, void **data) {
  Launch *self = call->launch;
  Owner *owner;
  if (!owner_or_none(state, &owner)) return false;
  size_t sizes[self->plan->native->num_outputs + 1];
  MXShimCall native = {.data = data, .to_zero = bytes_to_zero(self->plan, sizes)};
  const int status = plan_serve(self->plan, owner, &native, &call->request);
  /* A launch that CUDA refused leaves its error only here, where it must not stay. */
  const int error = self->last_error ? self->last_error() : 0;
  if (call->driver_error) return forget_failure(), fail(self, "_driver_failed", call->driver_error);
  if (PyErr_Occurred()) return false;
  if (status) return raise_status((PyObject *)self->plan, status, native.failed_in);
  return !error || fail(self, "_kernel_failed", error);
}

/* With the device current. */
static bool enqueue(Launch *self, PyObject *state, void **data) {
  Call call = {.request = {.extras = {.zero = zero}, .ask = ask}, .launch = self};
  MXShimExtras *extras = &call.request.extras;
  PyObject *turn = NULL, *owner;
  bool ok = (call.lane = current_lane(self, &extras->stream)) && (call.blocks = PyList_New(0)) &&
            take_address(PyObject_GetAttr(call.lane, random_name), &extras->gpu_random);
  if (ok && self->stateful) {
    PyObject *const args[] = {(PyObject *)self, call.lane, state};
    ok = (turn = PyObject_VectorcallMethod(begin_name, args, 3, NULL)) &&
         PyArg_UnpackTuple(turn, "turn", 2, 2, &state, &owner);
  }
  if (ok) {
    ok = invoke(&call, turn ? owner : Py_None, data);
    if (turn || PyList_GET_SIZE(call.blocks) || PyDict_GET_SIZE(self->busy)) {
      PyObject *const args[] = {call.lane, call.blocks, state};
      ok &= call_finally(self->end, args, 3);
    }
  }
  Py_XDECREF(turn);
  Py_XDECREF(call.blocks);
  Py_XDECREF(call.lane);
  return ok;
}

/* The driver may call back into Python, through a profiler's hooks or as the tests' stand-in. */
static void leave_device(Launch *self) {
  PyObject *type, *value, *traceback;
  void *context;
  PyErr_Fetch(&type, &value, &traceback);
  self->driver.pop(&context);
  PyErr_Restore(type, value, traceback);
}

PyObject *launch_replay(PyObject *object, PyObject *state, PyObject *const *given, int count,
                        void **data) {
  Launch *self = (Launch *)object;
  const int in = self->plan->native->num_inputs, out = self->plan->native->num_outputs;
  PyObject *outputs[out + 1];
  int ready = 0;
  bool ok = true;
  /* Before the device is entered, as PyTorch has its own idea of which one is current. */
  for (; ok && ready < out; ready += outputs[ready] != NULL) {
    PyObject *output = outputs[ready] =
        count > in ? Py_NewRef(given[in + ready])
                   : PyObject_CallNoArgs(PyTuple_GET_ITEM(self->allocators, ready));
    ok = count > in ||
         (output && take_address(PyObject_CallOneArg(self->address_of, output), data + in + ready));
  }
  const int error = ok ? self->driver.push(self->driver.context) : 0;
  if (error) ok = fail(self, "_driver_failed", error);
  if (ok) {
    ok = enqueue(self, state, data);
    leave_device(self);
  }
  return result_of(outputs, ready, ok);
}

/* run(state, *arrays) */
static PyObject *launch_run(PyObject *object, PyObject *const *args, Py_ssize_t count) {
  Launch *self = (Launch *)object;
  const int in = self->plan->native->num_inputs, out = self->plan->native->num_outputs;
  if (--count != in && count != in + out) return PyErr_BadArgument(), NULL;
  void *data[in + out + 1];
  for (int i = 0; i < count; i++) {
    if (!take_address(PyObject_CallOneArg(self->address_of, args[1 + i]), data + i)) return NULL;
  }
  return launch_replay(object, args[0], args + 1, count, data);
}

static PyObject *launch_lane(PyObject *self, PyObject *Py_UNUSED(arguments)) {
  void *stream;
  return current_lane((Launch *)self, &stream);
}

#define LAUNCH_FIELDS(DO) \
  DO(plan); DO(allocators); DO(address_of); DO(current_stream); DO(find_lane); DO(end); DO(busy)

static PyObject *launch_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Launch given;
  unsigned long long words[6], last_error;
  if (!intern(&random_name, "random") || !intern(&workspace_name, "_workspace") ||
      !intern(&begin_name, "_begin") ||
      !PyArg_ParseTuple(args, "O!(KKKKKK)KpO!OOOOO!", &PlanType, &given.plan, words, words + 1,
                        words + 2, words + 3, words + 4, words + 5, &last_error, &given.stateful,
                        &PyTuple_Type, &given.allocators, &given.address_of, &given.current_stream,
                        &given.find_lane, &given.end, &PyDict_Type, &given.busy)) {
    return NULL;
  }
  Launch *self = (Launch *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  memcpy(&self->driver, words, sizeof self->driver);
  self->last_error = (int (*)(void))last_error;
  self->stateful = given.stateful;
  LAUNCH_FIELDS(KEEP_FIELD);
  return (PyObject *)self;
}

static void launch_dealloc(PyObject *object) {
  Launch *self = (Launch *)object;
  LAUNCH_FIELDS(DROP_FIELD);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject LaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Launch",
    .tp_basicsize = sizeof(Launch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = launch_new,
    .tp_dealloc = launch_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"run", FASTCALL(launch_run), NULL},
        {"lane", launch_lane, METH_NOARGS, NULL},
        {0},
    },
};
