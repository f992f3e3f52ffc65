#define BITS 32
#include "simd/interpreter.inc"
#define BITS 64
#include "simd/interpreter.inc"
#undef ARCH
