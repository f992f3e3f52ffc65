/* Packed functions in C: an alarm that keeps a Python callback, and calls it when a running total
 * passes a limit. Python sees the alarm as an extension value. alarm.py builds and runs this. */
#include <stdlib.h>

#include "mxshim/packed.h"

enum { ALARM = 100 };

typedef struct {
  double total, limit;
  MXShimFunction *callback;
} Alarm;

static void destroy_alarm(void *value) {
  Alarm *alarm = value;
  mxshim_runtime->release(alarm->callback, MXSHIM_FUNCTION);
  free(alarm);
}

/* make_alarm(limit, callback) */
static MXSHIM_PACKED(make_alarm) {
  MXSHIM_EXPECT(MXSHIM_FLOAT, MXSHIM_FUNCTION);
  Alarm *alarm = malloc(sizeof *alarm);
  if (!alarm) return mxshim_runtime->fail("out of memory");
  *alarm = (Alarm){.limit = values[0].v_float64, .callback = values[1].v_handle};
  mxshim_runtime->retain(alarm->callback, MXSHIM_FUNCTION); /* an argument is only borrowed */
  result->v_handle = alarm;
  *result_code = ALARM;
  return 0;
}

/* add(alarm, amount) gives the callback's result if the alarm went off, or else None. */
static MXSHIM_PACKED(add) {
  MXSHIM_EXPECT(ALARM, MXSHIM_FLOAT);
  Alarm *alarm = values[0].v_handle;
  alarm->total += values[1].v_float64;
  if (alarm->total <= alarm->limit) return 0;
  const MXNetValue total = {.v_float64 = alarm->total};
  const int code = MXSHIM_FLOAT;
  return mxshim_runtime->call(alarm->callback, &total, &code, 1, result, result_code);
}

MXSHIM_EXPORT(MXSHIM_TYPE_NAMED("Alarm", ALARM, destroy_alarm),
              MXSHIM_FUNCTION_NAMED("make_alarm", make_alarm), MXSHIM_FUNCTION_NAMED("add", add))
