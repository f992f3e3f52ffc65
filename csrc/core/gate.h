/* Every call from C into Python passes this gate, which shuts before the interpreter goes. */
#ifndef MXSHIM_CORE_GATE_H_
#define MXSHIM_CORE_GATE_H_

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* cdef */
/* Refuses new entries, and gives those inside a bounded time to leave. Call it without the GIL. */
void mxshim_gate_shut(void);
/* end cdef */

typedef struct MXShimVisitor MXShimVisitor;
MXShimVisitor *mxshim_gate_enter(void); /* NULL once the gate has shut */
void mxshim_gate_leave(MXShimVisitor *const *visitor);

/* Declares `name`, true if Python may be called until the end of the scope. The gate is left even
 * if Python ends the thread. */
#define MXSHIM_PASS_GATE(name) \
  __attribute__((cleanup(mxshim_gate_leave))) MXShimVisitor *const name = mxshim_gate_enter()

#ifdef __cplusplus
}
#endif
#endif
