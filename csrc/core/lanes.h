/* Spreading threads over copies of something that each call writes, so that cores do not queue for
 * one cache line. Threads take lanes in turn, so two may share one. */
#ifndef MXSHIM_CORE_LANES_H_
#define MXSHIM_CORE_LANES_H_

enum { MXSHIM_NUM_LANES = 32, MXSHIM_CACHE_LINE = 64 };

#ifdef __cplusplus
extern "C"
#endif
int mxshim_lane(void);

#endif
