#include "core/catch.h"
#include "packed/runtime.h"

int mxshim_packed_call(MXShimFunction *function, const MXNetValue *values, const int *codes,
                       int count, MXNetValue *result, int *result_code) {
  result->v_uint64 = 0;
  *result_code = MXSHIM_NULL;
  // A caller may clean up with another call before it returns a fault, so that fault is kept.
  const MXShimFault *fault = mxshim_fault();
  __asm__("" : "+r"(fault));  // Otherwise each use looks the thread's address up again.
  const bool pending = fault->status;
  const MXShimFault earlier = pending ? mxshim_fault_take() : MXShimFault{};
  int failed;
  try {
    failed = function->call(function->self, values, codes, count, result, result_code);
  } catch (abi::__forced_unwind &) {
    throw;
  } catch (...) {
    failed = mxshim::fail_with_current_exception();
  }
  if (!failed) {
    if (pending || fault->status) mxshim_fault_set(earlier);
    return 0;
  }
  const MXShimFault latest = mxshim_fault_take();
  mxshim_fault_set(earlier);
  return latest.status ? mxshim_fault_set(latest) : mxshim_fail(MXSHIM_FAILED, nullptr);
}
