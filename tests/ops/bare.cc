// A library that writes the entry points itself, to do what MXNet's lib_api.cc never would.
// The environment variable BARE_THROWS names the one that throws.
#include <cstdlib>
#include <cstring>

#ifndef VERSION
#define VERSION 11
#endif
#ifndef COUNT
#define COUNT 1
#endif
#ifndef NAME
#define NAME "bare"
#endif

static int reached(const char *entry) {
  const char *chosen = std::getenv("BARE_THROWS");
  if (chosen && !std::strcmp(chosen, entry)) throw 42;
  return 1;
}
static const int constructed = reached("constructor");

#define ENTRY(name, ...) extern "C" int name(__VA_ARGS__)
#define PLAIN(name, result) ENTRY(name) { return reached(#name) ? result : 0; }
PLAIN(_opVersion, VERSION)
PLAIN(initialize, 1)
PLAIN(_opRegSize, COUNT)
PLAIN(_opCallInferSType, 1)
PLAIN(_opCallInferType, 1)
PLAIN(_opCallInferShape, 1)
PLAIN(_opCallMutateInputs, 1)
PLAIN(_opCallFCompute, 1)
PLAIN(_opCallFStatefulCompute, 1)
PLAIN(_opCallDestroyOpState, 0)
PLAIN(_opCallFree, 0)
PLAIN(_partRegSize, 1)
PLAIN(_passRegSize, 1)
PLAIN(_msgSize, 0)
#ifndef INCOMPLETE
PLAIN(_msgGet, 0)
#endif

ENTRY(_partRegGetCount, int, const char **name) { return *name = "part", reached(__func__); }
ENTRY(_passRegGet, int, void **, const char **name) { return *name = "pass", reached(__func__); }

ENTRY(_opRegGet, int, const char **name, int *, void *, void *, int *, void *, void *, int *,
      const char ***devices, const void ***creators, int *count, const void **parse,
      const void **type, void *, const void **shape, void *) {
  static const char *cpu = "cpu";
  static const void *token = &token;
  *name = NAME, *devices = &cpu, *creators = &token, *count = 1, *parse = *type = *shape = token;
  return reached(__func__);
}
ENTRY(_opCallParseAttrs, void *, void *, void *, int, int *inputs, int *outputs) {
  return *inputs = *outputs = 0, reached(__func__);
}
ENTRY(_opCallCreateOpState, void *, void *, void *, int, void *, int, void *, void *, int, void *,
      const void **state) {
  return *state = &constructed, reached(__func__);
}
