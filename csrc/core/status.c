#include "core/status.h"

#include <stdlib.h>
#include <string.h>

static _Thread_local MXShimFailure failure;

MXShimFailure mxshim_failure_take(void) {
  const MXShimFailure taken = failure;
  failure = (MXShimFailure){0};
  return taken;
}

int mxshim_failure_set(MXShimFailure next) {
  /* Releasing an exception runs Python code, which may record and take failures of its own. */
  while (failure.status) {
    const MXShimFailure old = mxshim_failure_take();
    free(old.detail);
    if (old.exception) old.release(old.exception);
  }
  failure = next;
  return next.status;
}

int mxshim_fail(int status, const char *detail) {
  return mxshim_failure_set(
      (MXShimFailure){.status = status, .detail = detail && *detail ? strdup(detail) : NULL});
}

int mxshim_failure_status(void) { return failure.status; }

const char *mxshim_failure_detail(void) { return failure.detail ? failure.detail : ""; }

void mxshim_failure_clear(void) { mxshim_fail(MXSHIM_OK, NULL); }
