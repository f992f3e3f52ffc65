/* A Python operator's definition, and getting from a host's token and texts to its settings. */
#include "python/provider/served.h"

enum { MOST_SETTINGS = 64 };

PyObject *listed_definitions;

/* An Op's own token is the address of its definition, which it keeps alive. */
static Definition *own_definition(const MXShimOp *op) {
  const bool is_own = op->library->is_python && !((uintptr_t)op->parse_attrs & MXSHIM_TOKEN_LISTED);
  return is_own ? (Definition *)op->parse_attrs : NULL;
}

/* A listed definition may be replaced at any moment, so the kernel holds it. */
static bool find_definition(MXShimToken token, Kernel *kernel) {
  const uintptr_t bits = (uintptr_t)token & ~(uintptr_t)MXSHIM_TOKEN_BACKWARD;
  *kernel = (Kernel){.definition = (Definition *)bits};
  if (!(bits & MXSHIM_TOKEN_LISTED)) return true;
  const Py_ssize_t index = bits / (2 * MXSHIM_TOKEN_LISTED);
  kernel->definition = (Definition *)PySequence_GetItem(listed_definitions, index);
  return (kernel->holds_definition = kernel->definition != NULL);
}

bool takes_training_keyword(const MXShimOp *op) {
  const Definition *definition = own_definition(op);
  return definition && (definition->takes_training || !definition->owns_training_name);
}

PyObject *listener_of(const MXShimOp *op) {
  Definition *definition = own_definition(op);
  return definition && definition->hears_of_records ? (PyObject *)definition : NULL;
}

static const char *text_at(const MXShimRequest *request, int index) {
  return (index % 2 ? request->values : request->keys)[index / 2];
}

static bool has_texts(const MXShimRequest *request, PyObject *texts) {
  const char *next = PyBytes_AS_STRING(texts), *end = next + PyBytes_GET_SIZE(texts);
  for (int i = 0; i < 2 * request->count; i++, next += strlen(next) + 1) {
    if (next == end || strcmp(next, text_at(request, i))) return false;
  }
  return next == end;
}

/* Each name and each value, with a NUL after it. */
static PyObject *texts_of(const MXShimRequest *request) {
  size_t size = 0;
  for (int i = 0; i < 2 * request->count; i++) size += strlen(text_at(request, i)) + 1;
  PyObject *texts = PyBytes_FromStringAndSize(NULL, size);
  char *next = texts ? PyBytes_AS_STRING(texts) : NULL;
  for (int i = 0; next && i < 2 * request->count; i++) next = stpcpy(next, text_at(request, i)) + 1;
  return texts;
}

static PyObject *parse(Definition *self, PyObject *texts, PyObject *parsed) {
  static PyObject *method;
  if (!intern(&method, "settings")) return NULL;
  PyObject *settings = PyObject_CallMethodOneArg((PyObject *)self, method, texts);
  PyObject *pair = settings ? PyTuple_Pack(2, texts, settings) : NULL;
  Py_XDECREF(settings);
  if (pair && PyDict_GET_SIZE(parsed) >= MOST_SETTINGS) PyDict_Clear(parsed);
  if (pair && PyDict_SetItem(parsed, texts, pair)) Py_CLEAR(pair);
  return pair;
}

/* Gives (texts, settings). */
NOINLINE static PyObject *look_up(Definition *self, Caches *caches, const MXShimRequest *request) {
  PyObject *parsed = slot_take(&caches->parsed) ?: PyDict_New();
  PyObject *texts = parsed ? texts_of(request) : NULL;
  PyObject *pair = texts ? dict_get(parsed, texts) ?: parse(self, texts, parsed) : NULL;
  Py_XDECREF(texts);
  slot_put(&caches->parsed, parsed);
  return pair;
}

/* The kernel must be cleared even after a failure. */
bool kernel_for(const MXShimRequest *request, Kernel *kernel) {
  if (!find_definition(request->token, kernel)) return false;
  Caches *caches = kernel->definition->caches + this_lane();
  PyObject *pair = slot_take(&caches->latest);
  if (!pair || !has_texts(request, PyTuple_GET_ITEM(pair, 0))) {
    Py_XDECREF(pair);
    if (!(pair = look_up(kernel->definition, caches, request))) return false;
  }
  kernel->settings = Py_NewRef(PyTuple_GET_ITEM(pair, 1));
  slot_put(&caches->latest, pair);
  return true;
}

void kernel_clear(Kernel *kernel) {
  Py_XDECREF(kernel->instance);
  Py_XDECREF(kernel->settings);
  if (kernel->holds_definition) Py_DECREF(kernel->definition);
}

static int definition_traverse(PyObject *object, visitproc visit, void *arg) {
  Definition *self = (Definition *)object;
  Py_VISIT(self->target);
  for (const Caches *caches = self->caches; caches < self->caches + NUM_LANES; caches++) {
    Py_VISIT(caches->parsed);
    Py_VISIT(caches->latest);
  }
  return 0;
}

static void definition_dealloc(PyObject *object) {
  Definition *self = (Definition *)object;
  PyObject_GC_UnTrack(object);
  Py_XDECREF(self->target);
  for (const Caches *caches = self->caches; caches < self->caches + NUM_LANES; caches++) {
    Py_XDECREF(caches->parsed);
    Py_XDECREF(caches->latest);
    for (int i = 0; i < NUM_SPARES; i++) Py_XDECREF(caches->spares[i]);
  }
  Py_TYPE(self)->tp_free(self);
}

#define FLAG(name) {#name, T_BOOL, offsetof(Definition, name), 0, NULL}

PyTypeObject DefinitionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mxshim._fastcall.Definition",
    .tp_basicsize = sizeof(Definition),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_traverse = definition_traverse,
    .tp_dealloc = definition_dealloc,
    .tp_members = (PyMemberDef[]){
        {"target", T_OBJECT, offsetof(Definition, target), 0, NULL},
        {"largest_copied", T_PYSSIZET, offsetof(Definition, largest_copied), 0, NULL},
        FLAG(stateful), FLAG(takes_lists), FLAG(infers_shape), FLAG(infers_type),
        FLAG(takes_training), FLAG(trains_by_default), FLAG(has_training_default),
        FLAG(owns_training_name), FLAG(hears_of_records), {0},
    },
};
