// A fast path for strtof and strtod, and so for std::stof and std::stod, with which kernels read
// their attributes on every call. The linker's --wrap sends only this library's calls here.
//
// The arithmetic is all in integers, so it is exact whatever the floating-point flags are.
#pragma once

#include <fenv.h>
#include <langinfo.h>

#include <limits>

#include "common.h"

namespace mxshim_sdk {
namespace {

constexpr int kMostDigits = 19;  // 10^19 fits in 64 bits

struct Decimal {
  bool negative;
  uint64_t digits;
  int places;  // the magnitude is digits / 10^places
  const char *end;
};

MXSHIM_INLINE bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Accepts only a whole string of the form -?D+(.D*)?(e-DD)?, which is how Python prints a float.
MXSHIM_INLINE bool scan(const char *text, Decimal *number) {
  number->negative = *text == '-';
  text += number->negative;
  const char *const first = text, *point = nullptr;
  uint64_t digits = 0;  // it wraps around only if there are too many
  for (; is_digit(*text); text++) digits = 10 * digits + (*text - '0');
  if (text == first) return false;
  if (*text == '.') {
    for (point = text++; is_digit(*text); text++) digits = 10 * digits + (*text - '0');
  }
  if (text - first - (point != nullptr) > kMostDigits) return false;
  number->digits = digits;
  number->places = point ? text - point - 1 : 0;
  if (text[0] == 'e' && text[1] == '-' && is_digit(text[2]) && is_digit(text[3])) {
    number->places += 10 * (text[2] - '0') + (text[3] - '0');
    text += 4;
  }
  number->end = text;
  if (*text || number->places > kMostDigits) return false;
  if (!point) return true;
  const char *radix = nl_langinfo(RADIXCHAR);
  return radix[0] == '.' && !radix[1];
}

constexpr uint64_t ten_to(int n) { return n ? 10 * ten_to(n - 1) : 1; }

// Gives the bits of the nearest Float to a positive number, which is always normal. Returns false
// if the number needs rounding and the rounding mode is not the default.
template <class Float>
MXSHIM_INLINE bool nearest(const Decimal &number, uint64_t *bits) {
  static constexpr uint64_t kPowers[kMostDigits + 1] = {
      ten_to(0),  ten_to(1),  ten_to(2),  ten_to(3),  ten_to(4),  ten_to(5),  ten_to(6),
      ten_to(7),  ten_to(8),  ten_to(9),  ten_to(10), ten_to(11), ten_to(12), ten_to(13),
      ten_to(14), ten_to(15), ten_to(16), ten_to(17), ten_to(18), ten_to(19)};
  constexpr int kPrecision = std::numeric_limits<Float>::digits;
  constexpr int kBias = std::numeric_limits<Float>::max_exponent - 1;
  // Both terms are scaled so that the quotient has exactly 64 bits.
  const uint64_t power = kPowers[number.places];
  const int up = __builtin_clzll(number.digits), down = __builtin_clzll(power);
  const uint64_t top = number.digits << up, divisor = power << down;
  const bool below_one = top < divisor;
  const __uint128_t wide = top, dividend = below_one ? wide << 64 : wide << 63;
  const uint64_t quotient = dividend / divisor;
  const bool remainder = static_cast<uint64_t>(dividend) != quotient * divisor;
  const uint64_t kept = quotient >> (64 - kPrecision), rest = quotient << kPrecision | remainder;
  if (rest && fegetround() != FE_TONEAREST) return false;
  // Ties go to even. The leading bit of `kept`, and any carry out of it, add to the exponent.
  const bool round_up = (rest | (kept & 1)) > uint64_t(1) << 63;
  *bits = (uint64_t(kBias - 1 + down - up - below_one) << (kPrecision - 1)) + kept + round_up;
  return true;
}

template <class Float, class Bits>
MXSHIM_INLINE Float parse(const char *text, char **end, Float (*libc)(const char *, char **)) {
  Decimal number;
  uint64_t magnitude = 0;
  if (!scan(text, &number) || (number.digits && !nearest<Float>(number, &magnitude))) {
    return libc(text, end);
  }
  if (end) *end = const_cast<char *>(number.end);
  Bits bits = magnitude | Bits(number.negative) << (8 * sizeof(Bits) - 1);
  __asm__("" : "+r"(bits));  // -ffast-math must not see a negative zero, which it may drop
  Float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace
}  // namespace mxshim_sdk

// These are weak so that a library's own wrappers win, and `used` so that -flto keeps them.
#define MXSHIM_WRAPPER __attribute__((weak, used, visibility("hidden")))

extern "C" {
float __real_strtof(const char *, char **);
double __real_strtod(const char *, char **);

MXSHIM_WRAPPER float __wrap_strtof(const char *text, char **end) {
  return mxshim_sdk::parse<float, uint32_t>(text, end, __real_strtof);
}

MXSHIM_WRAPPER double __wrap_strtod(const char *text, char **end) {
  return mxshim_sdk::parse<double, uint64_t>(text, end, __real_strtod);
}
}
