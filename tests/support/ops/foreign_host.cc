// A host that is neither mxshim nor MXNet. It drives the provider's last operator, which takes one
// float32 vector and gives one, from threads and exit handlers that Python does not control.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "mxshim/op_abi.h"

static void *provider;
static MXShimToken creator;
#define ENTRY(name) reinterpret_cast<decltype(MXShimEntries::name)>(dlsym(provider, #name))

static void report(const char *what, int succeeded, float value) {
  const char *message = "";
  for (int i = 0; i < ENTRY(_msgSize)(); i++) ENTRY(_msgGet)(i, &message);
  char line[4096];  // not dprintf, whose buffer exit() on another thread may free under it
  if (succeeded) snprintf(line, sizeof line, "%s: %g\n", what, value);
  else snprintf(line, sizeof line, "%s failed: %s\n", what, message);
  if (write(1, line, strlen(line)) < 0) abort();
}

static void *create() {
  const char *keys[] = {"start"}, *values[] = {"10"};
  void *state = nullptr;
  if (!ENTRY(_opCallCreateOpState)(creator, keys, values, 1, "cpu", 0, 0, 0, 0, 0, &state)) {
    report("create", false, 0);
  }
  return state;
}

static void call(void *state, float value) {
  int64_t size = 4;
  const int64_t *shape = &size;
  int ndim = 1, zero = 0;
  float *x = new float[size], *y = new float[size];
  std::fill_n(x, size, value), std::fill_n(y, size, -1);
  const int succeeded = ENTRY(_opCallFStatefulCompute)(
      true, state, &shape, &ndim, (void **)&x, &zero, 0, 0, 0, 1, &shape, &ndim, (void **)&y, &zero,
      0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, &zero, &zero, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
  report("call", succeeded, y[size - 1]);
  for (volatile float *freed : {x, y}) {
    for (int i = 0; i < size; i++) freed[i] = -999;
    delete[] freed;
  }
}

static void on_new_thread(void *(*body)(void *), void *state) {
  pthread_t thread;
  pthread_create(&thread, nullptr, body, state);
  pthread_join(thread, nullptr);
}

extern "C" void open_provider(const char *path) {
  provider = dlopen(path, RTLD_NOW);
  if (!ENTRY(initialize)(10901) || ENTRY(_opVersion)() != 11) abort();
  const char *name, **devices;
  MXShimToken *kernels, *creators, token;
  int number;
  ENTRY(_opRegGet)(ENTRY(_opRegSize)() - 1, &name, &number, &devices, &kernels, &number, &devices,
                   &kernels, &number, &devices, &creators, &number, &token, &token, &token, &token,
                   &token);
  creator = creators[0];
}

extern "C" void whole_life_on_own_thread() {
  on_new_thread([](void *state) {
    if ((state = create())) {
      for (float value : {1, 2, 3}) call(state, value);
      ENTRY(_opCallDestroyOpState)(state);
    }
    return state;
  }, nullptr);
}

static void *kept;
static void *come_late(void *state) {
  call(state, 1);
  create();
  ENTRY(_opCallDestroyOpState)(state);
  dprintf(1, "survived\n");
  return nullptr;
}

extern "C" void late_from_atexit() {
  kept = create();
  atexit([] { come_late(kept); });
}

extern "C" void late_from_static_destructor() {
  static struct Late {
    void *state = create();
    ~Late() { come_late(state); }
  } late;
}

extern "C" void late_from_foreign_thread() {
  kept = create();
  atexit([] { on_new_thread(come_late, kept); });
}

// Keeps calling, creating and destroying on another thread, right through the exit.
extern "C" void busy_through_exit() {
  kept = create();
  pthread_t thread;
  pthread_create(&thread, nullptr, [](void *) -> void * {
    for (;;) {
      call(kept, 0);
      if (void *state = create()) ENTRY(_opCallDestroyOpState)(state);
    }
  }, nullptr);
}

// Starts a call that the operator never returns from, and destroys that state at exit.
extern "C" void stuck_through_exit() {
  kept = create();
  pthread_t thread;
  pthread_create(&thread, nullptr, [](void *state) { return call(state, 0), state; }, kept);
  atexit([] { on_new_thread(come_late, kept); });
}
