#define BITS 32
#include "packet/interpreter.inc"
#define BITS 64
#include "packet/interpreter.inc"
#undef ARCH
