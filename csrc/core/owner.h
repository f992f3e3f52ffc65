/* The one owner type: a pointer and its destroy callback, used by one thread at a time.
 * Any function here that can wait must be called without the GIL. */
#ifndef MXSHIM_CORE_OWNER_H_
#define MXSHIM_CORE_OWNER_H_

#include "mxshim/value.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How long fork and exit wait for a call on another thread, which may never end. */
enum { MXSHIM_PATIENCE_SECONDS = 1 };
/* Of the constructor that installs the fork handlers. */
#define MXSHIM_OWNER_PRIORITY 200

/* cdef */
typedef struct MXShimOwner MXShimOwner;

enum {
  MXSHIM_KIND_LIBRARY, /* never closes: entering it is what serialises its calls */
  /* At exit these close in this order, so the first may depend on the second. */
  MXSHIM_KIND_STATE,
  MXSHIM_KIND_PYTHON_STATE,
  /* Only mxshim_owner_close destroys this, as only its caller can know that no kernel uses it. */
  MXSHIM_KIND_GPU_STATE,
  /* These end with their last reference, which C may still hold and use after Python has gone. */
  MXSHIM_KIND_FUNCTION,
  MXSHIM_KIND_ARRAY,
  MXSHIM_KIND_EXTENSION,
  MXSHIM_KIND_HANDLE,
  MXSHIM_NUM_KINDS
};

/* How many pointers of this kind have not been destroyed yet. */
long mxshim_live_count(int kind);

/* Closes every CPU state, newest first. From here on, no close waits without a bound. */
void mxshim_close_all(void);
/* end cdef */

/* NULL when out of memory; the pointer is then still the caller's. */
MXShimOwner *mxshim_owner_new(int kind, void *pointer, MXShimDestroy destroy);

/* Waits for this thread's turn, first come first served. A wait that could never end is refused.
 * After MXSHIM_OK, `*pointer` stays valid until mxshim_owner_leave. */
int mxshim_owner_enter(MXShimOwner *owner, void **pointer);
void mxshim_owner_leave(MXShimOwner *owner);

/* Refuses new calls, waits for the one in flight, and destroys the pointer. If that call is
 * itself waiting for this thread, it destroys the pointer as it leaves. Returns the status of
 * any failure that the destroy callback recorded. */
int mxshim_owner_close(MXShimOwner *owner);
int mxshim_owner_is_closed(MXShimOwner *owner);

/* Closes, then gives up the owner itself. A GPU state that is still open is left undestroyed. */
int mxshim_owner_free(MXShimOwner *owner);

/* Gives other threads a bounded time to come out of every library. */
void mxshim_settle(void);

#ifdef __cplusplus
}
#endif
#endif
