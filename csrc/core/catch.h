// Describing a C++ exception of any type. Call these while it is being handled.
#ifndef MXSHIM_CORE_CATCH_H_
#define MXSHIM_CORE_CATCH_H_

#include <cxxabi.h>

#include <string>

namespace mxshim {

std::string describe_current_exception();
int fail_with_current_exception() noexcept;

}  // namespace mxshim
#endif
