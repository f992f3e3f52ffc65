/* What takes the GIL's place on a free-threaded build. With a GIL, all of it costs nothing. */
#ifndef MXSHIM_PYTHON_THREADS_H_
#define MXSHIM_PYTHON_THREADS_H_

#include "core/lanes.h"
#include "python/fastcall.h"

/* `LOCKED(object) { ... }` is a critical section. Like the GIL, its lock is dropped whenever the
 * thread blocks or runs Python. The block may `return`, but must not `break` or `continue`. */
#ifdef Py_GIL_DISABLED
#define LOCKED(object)                                                          \
  for (PyCriticalSection section __attribute__((cleanup(PyCriticalSection_End))), \
       *once = (PyCriticalSection_Begin(&section, (PyObject *)(object)), &section); \
       once; once = NULL)
#else
#define LOCKED(object)
#endif

/* `PER_LANE(fields) name[NUM_LANES]` declares a cache that each thread finds at `this_lane()`, so
 * that no two cores write one cache line. Threads may share a lane, so its fields are slots. */
#ifdef Py_GIL_DISABLED
enum { NUM_LANES = MXSHIM_NUM_LANES };
#define PER_LANE(...) struct { __VA_ARGS__ char gap[MXSHIM_CACHE_LINE]; }
static inline int this_lane(void) { return mxshim_lane(); }
#else
enum { NUM_LANES = 1 };
#define PER_LANE(...) struct { __VA_ARGS__ }
static inline int this_lane(void) { return 0; }
#endif

/* A slot holds one reference, or NULL. A thread takes that out while it uses the object and then
 * puts it back, which is safe without a lock, and leaves a shared reference count alone. */
static inline PyObject *slot_swap(PyObject **slot, PyObject *object) {
#ifdef Py_GIL_DISABLED
  return __atomic_exchange_n(slot, object, __ATOMIC_ACQ_REL);
#else
  PyObject *old = *slot;
  *slot = object;
  return old;
#endif
}

static inline PyObject *slot_take(PyObject **slot) { return slot_swap(slot, NULL); }

static inline void slot_put(PyObject **slot, PyObject *object) {
  PyObject *old = slot_swap(slot, object);
  if (MXSHIM_RARELY(old)) Py_DECREF(old);
}

/* Gives a new reference, or NULL, with an exception set only if the lookup itself failed. */
static inline PyObject *dict_get(PyObject *dict, PyObject *key) {
#ifdef Py_GIL_DISABLED
  PyObject *value;
  PyDict_GetItemRef(dict, key, &value);
  return value;
#else
  return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}

/* Whether the caller has the only reference. Without a GIL, that is known only to the thread that
 * made the object, and is false on any other. */
static inline bool is_only_reference(PyObject *object) {
#ifdef Py_GIL_DISABLED
  return PyUnstable_Object_IsUniquelyReferenced(object);
#else
  return Py_REFCNT(object) == 1;
#endif
}

#endif
