// Opening a library and reading what it registers.
#include <dlfcn.h>
#include <sys/mman.h>

#include "host/guard.h"

using mxshim::catching;
using mxshim::guarded;

int mxshim_dlopen(const char *path, void **handle) {
  // Operators register themselves in static constructors, which can throw. The pointer hides
  // glibc's promise that dlopen does not, on which the compiler would drop the handler.
  void *(*volatile open)(const char *, int) = dlopen;
  const int status = catching(MXShimLibrary{}, [&] {
    return (*handle = open(path, RTLD_NOW | RTLD_LOCAL)) != nullptr;
  });
  return status == MXSHIM_FAILED ? mxshim_fail(status, dlerror()) : status;
}

void *mxshim_dlsym(void *handle, const char *name) { return dlsym(handle, name); }

int mxshim_is_loaded(const char *path) {
  void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (handle) dlclose(handle);
  return handle != nullptr;
}

// Swaps pages that are backed by a file for an anonymous copy at the same address.
int mxshim_detach_pages(uintptr_t start, size_t size, int protection) {
  void *pages = reinterpret_cast<void *>(start);
  void *copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return MXSHIM_NO_MEMORY;
  // Not memcpy: a sanitizer would object to reading the padding between globals.
  [&]() __attribute__((no_sanitize_address)) {
    for (size_t i = 0; i < size / sizeof(long); i++) {
      static_cast<long *>(copy)[i] = static_cast<volatile long *>(pages)[i];
    }
  }();
  if (mprotect(copy, size, protection) == 0 &&
      mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, pages) != MAP_FAILED) {
    return MXSHIM_OK;
  }
  munmap(copy, size);
  return MXSHIM_FAILED;
}

MXShimLibrary *mxshim_library_new(void) {
  auto *library = new (std::nothrow) MXShimLibrary{};
  if (library && (library->turns = mxshim_owner_new(MXSHIM_KIND_LIBRARY, library, nullptr))) {
    return library;
  }
  delete library;
  return nullptr;
}

int mxshim_initialize(const MXShimLibrary *library, int mxnet_version) {
  return guarded(*library, true, [&] { return library->entries.initialize(mxnet_version); });
}

int mxshim_count(const MXShimLibrary *library, MXShimCount entry, int *count) {
  return guarded(*library, true, [&] {
    *count = entry();
    return true;
  });
}

int mxshim_get_op(const MXShimLibrary *library, int index, MXShimRegistration *op) {
  return guarded(*library, true, [&] {
    library->entries._opRegGet(
        index, &op->name, &op->is_subgraph,
        &op->forward.devices, &op->forward.tokens, &op->forward.count,
        &op->backward.devices, &op->backward.tokens, &op->backward.count,
        &op->create.devices, &op->create.tokens, &op->create.count,
        &op->parse_attrs, &op->infer_type, &op->infer_storage, &op->infer_shape,
        &op->mutate_inputs);
    return true;
  });
}

int mxshim_get_pass(const MXShimLibrary *library, int index, const char **name) {
  return guarded(*library, true, [&] {
    MXShimToken body;
    library->entries._passRegGet(index, &body, name);
    return true;
  });
}

int mxshim_get_partitioner(const MXShimLibrary *library, int index, const char **name) {
  return guarded(*library, true, [&] {
    library->entries._partRegGetCount(index, name);
    return true;
  });
}
