/* Threads that help with large inputs. Not OpenMP, which hangs after fork. */
#ifndef MXSHIM_PACKET_POOL_H_
#define MXSHIM_PACKET_POOL_H_

/* Calls work(context, 0) here, while up to `workers - 1` other threads may call it with the numbers
 * after 0. None is waited for unless it has started, so `work` must share out the job itself. */
void mxshim_share_work(void (*work)(void *context, int worker), void *context, int workers);

#endif
