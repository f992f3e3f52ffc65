/* What XLA calls: once for each site as it compiles a program, and then for each run. */
#include "python/xla/xla.h"

static PyObject *open_site;
static int64_t site_type_id; /* XLA fills it in. */
static const XlaTypeInfo site_type = {sizeof site_type, NULL, site_release};

void site_release(void *pointer) {
  Site *site = pointer;
  if (--site->references) return;
  release_object(site->python);
  free(site);
}

static XlaError *error_saying(const XlaCallFrame *frame, const char *message) {
  XlaErrorArgs args = {offsetof(XlaErrorArgs, errc) + sizeof args.errc, NULL, message,
                       XLA_UNKNOWN_ERROR};
  return frame->api->create_error(&args);
}

/* A step gives Python's answer, which is bytes if it is the message of an error. */
typedef PyObject *Step(const XlaCallFrame *frame, Site *site);

MXSHIM_COLD static XlaError *with_python(Step *step, const XlaCallFrame *frame, Site *site) {
  MXSHIM_PASS_GATE(open);
  if (!open) return error_saying(frame, "mxshim cannot go on, as the interpreter is exiting");
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *answer = step(frame, site);
  XlaError *error = NULL;
  if (!answer) {
    exception_record_current();
    error = error_saying(frame, mxshim_fault_text());
    mxshim_fault_clear();
  } else if (PyBytes_Check(answer)) {
    error = error_saying(frame, PyBytes_AS_STRING(answer));
  }
  Py_XDECREF(answer);
  PyGILState_Release(gil);
  return error;
}

static PyObject *find_operator(const XlaCallFrame *frame, Site *site) {
  if (frame->attrs.size != 1 || frame->attrs.types[0] != XLA_STRING) {
    return PyBytes_FromString("this call was not made by mxshim.jax, or is from a newer one");
  }
  const XlaText *text = frame->attrs.attrs[0];
  site->python = PyObject_CallFunction(open_site, "y#", text->ptr, (Py_ssize_t)text->len);
  return Py_XNewRef(site->python);
}

/* A dtype that no operator has, such as a token's, is None. */
static PyObject *specs_of(const XlaBuffers *buffers) {
  static const int types[] = {XLA_F32, XLA_F64, XLA_F16, XLA_U8, XLA_S32, XLA_S8, XLA_S64};
  PyObject *specs = PyList_New(buffers->size);
  for (int i = 0; specs && i < buffers->size; i++) {
    const XlaBuffer *buffer = buffers->items[i];
    PyObject *dtype = Py_None, *shape = shape_tuple((MXShimSpec){buffer->dims, buffer->rank, 0});
    for (int code = 0; code < MXSHIM_NUM_DTYPES; code++) {
      if (types[code] == buffer->dtype) dtype = (PyObject *)dtypes[code];
    }
    PyObject *spec = Py_BuildValue("NO", shape, dtype);
    if (spec) PyList_SET_ITEM(specs, i, spec);
    else Py_CLEAR(specs);
  }
  return specs;
}

static bool take_plan(Site *site, PyObject *bound) {
  Plan *plan;
  PyObject *training, *state;
  unsigned long long rng;
  if (!PyArg_ParseTuple(bound, "O!ippppOOK", &PlanType, &plan, &site->batch_rank, &site->saves,
                        &site->restores, &site->destroys, &site->checks_turn, &training, &state,
                        &rng)) {
    return false;
  }
  site->mode = site->saves || site->restores ? MXSHIM_RECORDED : MXSHIM_UNRECORDED;
  if (training != Py_None) site->mode = training == Py_True ? MXSHIM_TRAINING : MXSHIM_NOT_TRAINING;
  site->live_state = Py_IS_TYPE(state, &OwnerType) ? ((Owner *)state)->native : NULL;
  site->rng = (MXShimRng *)rng;
  site->plan = plan->native;
  return true;
}

static PyObject *find_plan(const XlaCallFrame *frame, Site *site) {
  PyObject *operands = specs_of(&frame->args), *results = operands ? specs_of(&frame->rets) : NULL;
  PyObject *bound =
      results ? PyObject_CallMethod(site->python, "bind", "OO", operands, results) : NULL;
  Py_XDECREF(operands);
  Py_XDECREF(results);
  if (!bound || PyBytes_Check(bound)) return bound;
  LOCKED(site->python) {
    if (!site->plan && !take_plan(site, bound)) Py_CLEAR(bound); /* Another run may have won. */
  }
  return bound;
}

static PyObject *word_fault(const XlaCallFrame *Py_UNUSED(frame), Site *site) {
  return PyObject_CallMethod(site->python, "explain", NULL);
}

static XlaStateArgs state_args(const XlaCallFrame *frame, Site *site) {
  return (XlaStateArgs){sizeof(XlaStateArgs), NULL, frame->ctx, XLA_INSTANTIATE, &site_type_id,
                        site};
}

/* XLA asks each handler about itself when it is registered. */
MXSHIM_COLD static XlaError *describe(const XlaCallFrame *frame) {
  XlaMetadata *metadata = frame->extension_start->metadata;
  metadata->api_version = (XlaVersion){sizeof(XlaVersion), NULL, XLA_API_MAJOR, XLA_API_MINOR};
  metadata->traits = 0, metadata->state_type_id = site_type_id;
  return NULL;
}

static bool asks_for_metadata(const XlaCallFrame *frame) {
  return frame->extension_start && frame->extension_start->type == XLA_METADATA;
}

static XlaError *instantiate(XlaCallFrame *frame) {
  if (asks_for_metadata(frame)) return describe(frame);
  Site *site = calloc(1, sizeof *site);
  if (!site) return error_saying(frame, "out of memory");
  site->references = 1;
  XlaStateArgs args = state_args(frame, site);
  XlaError *error = with_python(find_operator, frame, site) ?: frame->api->set_state(&args);
  if (error && site->python) release_object(site->python);
  if (error) free(site);
  return error;
}

/* XLA has the processor flush subnormal numbers to zero, which no other host does. */
#if defined(__x86_64__)
enum { FLUSHES = 0x8040 };
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
enum { FLUSHES = 1 << 24 };
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else /* XLA leaves other processors alone. */
enum { FLUSHES = 0 };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t Py_UNUSED(mode)) {}
#endif

static XlaError *execute(XlaCallFrame *frame) {
  if (MXSHIM_RARELY(asks_for_metadata(frame))) return describe(frame);
  XlaStateArgs args = state_args(frame, NULL);
  XlaError *error = frame->api->get_state(&args);
  if (MXSHIM_RARELY(error)) return error;
  Site *site = args.state;
  const uint64_t mode = float_mode();
  set_float_mode(mode & ~(uint64_t)FLUSHES);
  if (MXSHIM_RARELY(!site->plan)) error = with_python(find_plan, frame, site);
  if (!error && run_examples(site, &frame->args, &frame->rets)) {
    error = with_python(word_fault, frame, site);
  }
  set_float_mode(mode);
  return error;
}

static PyObject *capsule(const void *pointer) { return PyCapsule_New((void *)pointer, NULL, NULL); }

static PyObject *xla_handler(PyObject *Py_UNUSED(module), PyObject *opener) {
  Py_XSETREF(open_site, Py_NewRef(opener));
  return Py_BuildValue("{sNsN}{sNsN}", "type_id", capsule(&site_type_id), "type_info",
                       capsule(&site_type), "instantiate", capsule(instantiate), "execute",
                       capsule(execute));
}

bool add_xla(PyObject *module) {
  static PyMethodDef functions[] = {
      {"xla_handler", xla_handler, METH_O, "Take the maker of sites, and give what XLA registers."},
      {"take_new_state_ids", saved_take_new_ids, METH_NOARGS,
       "Give the IDs of the states that XLA's programs have saved since the last call."},
      {"destroy_saved_state", saved_destroy, METH_O, "Destroy it if it is there. Give a status."},
      {0},
  };
  return !PyModule_AddFunctions(module, functions);
}
