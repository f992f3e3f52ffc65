/* Sharing a long pass over memory with the pool's threads. */
#ifndef MXSHIM_SIMD_SPANS_H_
#define MXSHIM_SIMD_SPANS_H_

#include <stddef.h>

typedef void (*MXShimSpanWork)(void *context, size_t begin, size_t end);

/* Calls `work` for spans that cover `count` items once, in any order and on any thread. Where they
 * begin and end depends only on these arguments. `item_size` is a power of two. */
void mxshim_share_spans(MXShimSpanWork work, void *context, size_t count, size_t item_size);
void mxshim_share_zeroing(void *data, size_t size);

#endif
