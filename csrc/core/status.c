#include "core/status.h"

#include <stdlib.h>
#include <string.h>

static _Thread_local struct {
  int status;
  char *detail;
} failure;

int mxshim_fail(int status, const char *detail) {
  char *copy = detail && *detail ? strdup(detail) : NULL;
  free(failure.detail);
  failure.detail = copy;
  return failure.status = status;
}

int mxshim_failure_status(void) { return failure.status; }

const char *mxshim_failure_detail(void) { return failure.detail ? failure.detail : ""; }

void mxshim_failure_clear(void) { mxshim_fail(MXSHIM_OK, NULL); }
