#include "core/catch.h"

#include <cstdlib>
#include <memory>
#include <typeinfo>

#include "core/fault.h"

namespace mxshim {

std::string describe_current_exception() {
  const std::type_info *type = abi::__cxa_current_exception_type();
  if (!type) return "an exception from another language";
  std::unique_ptr<char, void (*)(void *)> readable(
      abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr), std::free);
  const std::string name = readable ? readable.get() : type->name();
  try {
    throw;
  } catch (const std::exception &error) {
    return name + ": " + error.what();
  } catch (const std::string &text) {
    return "std::string: " + text;
  } catch (const char *text) {
    return name + ": " + (text ? text : "");
  } catch (int number) {
    return name + ": " + std::to_string(number);
  } catch (...) {
    return name;
  }
}

int fail_with_current_exception() noexcept try {
  return mxshim_fail(MXSHIM_THREW, describe_current_exception().c_str());
} catch (const std::bad_alloc &) {
  return mxshim_fail(MXSHIM_NO_MEMORY, nullptr);
}

}  // namespace mxshim
