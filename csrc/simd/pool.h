/* A thread pool for large inputs. OpenMP is not used, as it hangs after fork. */
#ifndef MXSHIM_PACKET_POOL_H_
#define MXSHIM_PACKET_POOL_H_

/* Calls work(context, 0) here, while up to `workers - 1` other threads may call it with 1, 2 and so
 * on. A thread that starts too late is left out, so any one call must be able to finish the job. */
void mxshim_share_work(void (*work)(void *context, int worker), void *context, int workers);

#endif
