// Python's own `str(float)` would take as long as all the rest of a call with a new attribute.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstddef>

// Writes what `str` gives, in up to 32 bytes. Gives the length, or 0 to leave the number to Python.
extern "C" size_t spell_float([[maybe_unused]] double number, [[maybe_unused]] char *text) {
#ifdef __cpp_lib_to_chars
  if (number != 0 && !(std::abs(number) >= 1e-4 && std::abs(number) < 1e15)) return 0;
  char *end = std::to_chars(text, text + 30, number, std::chars_format::fixed).ptr;
  if (number == std::trunc(number)) end = std::copy_n(".0", 2, end);
  return end - text;
#else
  return 0;
#endif
}
