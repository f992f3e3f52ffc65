// A library that writes the entry points itself, to do what MXNet's lib_api.cc never would.
// The environment variable BARE_THROWS names the one that throws, and BARE_<name> an answer.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#ifndef VERSION
#define VERSION 11
#endif

static int reached(const char *entry) {
  const char *chosen = std::getenv("BARE_THROWS");
  if (chosen && !std::strcmp(chosen, entry)) throw 42;
  return 1;
}
static const int constructed = reached("constructor");

static int answer(const char *variable, int usual) {
  const char *text = std::getenv(variable);
  return text ? std::atoi(text) : usual;
}
#define ANSWER(name, usual) answer("BARE_" #name, usual)
// BARE_null gives the number of the one pointer that is null.
#define UNLESS_NULL(number, pointer) (ANSWER(null, -1) == (number) ? nullptr : (pointer))

// The list is capped, as a host must refuse a larger count without reading the list.
template <class T>
static T *filled(int count, T value) {
  count = std::clamp(count, 0, 4096);
  T *list = static_cast<T *>(std::malloc(count * sizeof(T)));
  std::fill_n(list, count, value);
  return list;
}

#define ENTRY(name, ...) extern "C" int name(__VA_ARGS__)
#define PLAIN(name, result) ENTRY(name) { return reached(#name) ? result : 0; }
PLAIN(_opVersion, VERSION)
PLAIN(initialize, 1)
PLAIN(_opRegSize, ANSWER(ops, 1))
PLAIN(_opCallInferSType, 1)
PLAIN(_opCallFCompute, 1)
PLAIN(_opCallFStatefulCompute, 1)
PLAIN(_opCallDestroyOpState, 0)
PLAIN(_partRegSize, ANSWER(partitioners, 1))
PLAIN(_passRegSize, ANSWER(passes, 1))
PLAIN(_msgSize, 0)
#ifndef INCOMPLETE
PLAIN(_msgGet, 0)
#endif

ENTRY(_partRegGetCount, int, const char **name) {
  return *name = UNLESS_NULL(0, "part"), reached(__func__);
}
ENTRY(_passRegGet, int, void **, const char **name) {
  return *name = UNLESS_NULL(1, "pass"), reached(__func__);
}

ENTRY(_opRegGet, int, const char **name, int *, void *, void *, int *, void *, void *, int *,
      const char ***devices, const void ***creators, int *count, const void **parse,
      const void **type, void *, const void **shape, const void **mutate) {
  static const char *cpu = UNLESS_NULL(2, "cpu");
  static const void *token = &token;
  *name = UNLESS_NULL(3, "bare"), *devices = &cpu, *creators = UNLESS_NULL(4, &token);
  *count = ANSWER(creators, 1), *parse = *type = *shape = token;
  if (ANSWER(mutated, 0)) *mutate = token;
  return reached(__func__);
}
ENTRY(_opCallParseAttrs, void *, void *, void *, int, int *inputs, int *outputs) {
  return *inputs = ANSWER(inputs, 0), *outputs = ANSWER(outputs, 0), reached(__func__);
}
ENTRY(_opCallMutateInputs, void *, void *, void *, int, int **indices, int *count) {
  *count = ANSWER(mutated, 0);
  return *indices = UNLESS_NULL(5, filled(*count, ANSWER(index, 0))), reached(__func__);
}
ENTRY(_opCallInferType, void *, void *, void *, int, int *, int, int *codes, int count) {
  return std::fill_n(codes, count, ANSWER(code, 0)), reached(__func__);
}
ENTRY(_opCallInferShape, void *, void *, void *, int, unsigned **given, int *, int inputs,
      unsigned ***in_rows, int **in_ndims, unsigned ***rows, int **ndims, int outputs) {
  *in_ndims = filled(inputs, 1), *in_rows = filled<unsigned *>(inputs, nullptr);
  for (int i = 0; i < inputs; i++) (*in_rows)[i] = filled(1, given[i][0]);
  *ndims = UNLESS_NULL(6, filled(outputs, ANSWER(ndim, 0)));
  *rows = UNLESS_NULL(7, filled<unsigned *>(outputs, nullptr));
  for (int i = 0; *rows && i < outputs; i++) {
    (*rows)[i] = UNLESS_NULL(8, filled<unsigned>(ANSWER(ndim, 0), ANSWER(dim, 0)));
  }
  return reached(__func__);
}
ENTRY(_opCallFree, void *memory) { return std::free(memory), reached(__func__); }
ENTRY(_opCallCreateOpState, void *, void *, void *, int, void *, int, void *, void *, int, void *,
      const void **state) {
  return *state = UNLESS_NULL(9, &constructed), reached(__func__);
}
