/* A failure as text, for callers that are not Python. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/gate.h"
#include "core/status.h"

static pthread_key_t last_text;

__attribute__((constructor)) static void set_up(void) { pthread_key_create(&last_text, free); }

const char *mxshim_failure_text(void) {
  if (!mxshim_failure_status()) return "";
  const char *detail = mxshim_failure_detail();
  MXSHIM_PASS_GATE(open);
  if (!open && !*detail) return "the Python interpreter has shut down";
  char *text = *detail ? strdup(detail) : mxshim_py_failure_text();
  free(pthread_getspecific(last_text));
  pthread_setspecific(last_text, text);
  return text ? text : "";
}
