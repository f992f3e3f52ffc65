#include "host/guard.h"

namespace mxshim {
int fail_in_library(const MXShimLibrary &library, int status, int first_message) noexcept {
  // The provider leaves its own fault on the thread, with the exception in it.
  if (status == MXSHIM_FAILED && library.is_python && mxshim_fault()->status) {
    return mxshim_fault()->status;
  }
  std::string detail;
  try {
    if (status == MXSHIM_THREW) detail = describe_current_exception() + '\n';
    // The list only grows and each read leaks, so read just what this call added.
    const int end = first_message < 0 ? first_message : library.entries._msgSize();
    for (int index = first_message; index < end; index++) {
      const char *text = nullptr;
      library.entries._msgGet(index, &text);
      if (text) detail.append(text).push_back('\n');
    }
  } catch (...) {
    // The fault still stands, with the detail gathered so far.
  }
  return mxshim_fail(status, detail.c_str());
}

}  // namespace mxshim
