// Getting a shared library's file into the process, with the checks that dlopen leaves out.
#include <dlfcn.h>
#include <elf.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <string>

#include "host/guard.h"

using namespace mxshim;

namespace {

MXShimOwner *const names_lock = mxshim_owner_of_kind(MXSHIM_KIND_LIBRARY, nullptr, nullptr);
auto &files_by_name = *new std::map<std::string, std::pair<dev_t, ino_t>>;

// dlopen would die of SIGBUS on a file that ends before its segments do. It refuses any other
// damage by itself, and so this passes that.
bool is_truncated(const char *path, uint64_t size) {
  const std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(path, "rbe"), std::fclose);
  auto read = [&](auto &into, uint64_t offset) {
    return !fseeko(file.get(), offset, SEEK_SET) && std::fread(&into, sizeof into, 1, file.get());
  };
  char ident[EI_DATA + 1];
  if (!file || !read(ident, 0) || std::memcmp(ident, ELFMAG "\2\1", sizeof ident)) return false;
  Elf64_Ehdr header;
  Elf64_Phdr segment;
  bool whole = read(header, 0);
  for (uint64_t i = 0; whole && i < header.e_phnum; i++) {
    whole = read(segment, header.e_phoff + i * header.e_phentsize) && segment.p_offset <= size &&
            segment.p_filesz <= size - segment.p_offset;
  }
  return !whole;
}

// The loader answers a name that it has seen with the old code, even if the file was replaced.
// Another spelling of the same directory makes it look again, and keeps $ORIGIN right.
int choose_name(std::string &name, const struct stat &file) {
  return locked(names_lock, [&] {
    const std::pair identity(file.st_dev, file.st_ino);
    do name.insert(name.rfind('/'), "/.");
    while (files_by_name.emplace(name, identity).first->second != identity);
    return +MXSHIM_OK;
  });
}

int open_name(const std::string &name, void **handle) {
  // Operators register themselves in static constructors, which can throw. The pointer hides
  // glibc's promise that dlopen does not, on which the compiler would drop the handler.
  void *(*volatile open)(const char *, int) = dlopen;
  const int status = catching(MXShimLibrary{}, [&] {
    return (*handle = open(name.c_str(), RTLD_NOW | RTLD_LOCAL)) != nullptr;
  });
  if (status != MXSHIM_FAILED) return status;
  const std::string cause = dlerror(), prefix = name + ": ";
  return mxshim_fail(MXSHIM_CANNOT_OPEN, &cause[cause.rfind(prefix, 0) ? 0 : prefix.size()]);
}

}  // namespace

int mxshim_dlopen(const char *path, void **handle) {
  return locked(nullptr, [&] {
    std::string name = path;
    struct stat file;
    // A name with no slash is for the loader to search for.
    if (std::strchr(path, '/') && !stat(path, &file)) {
      if (!S_ISREG(file.st_mode)) {
        return mxshim_fail(MXSHIM_CANNOT_OPEN, "it is not a regular file");
      }
      if (is_truncated(path, file.st_size)) {
        const std::string cause = "it is truncated, at " + std::to_string(file.st_size) + " bytes";
        return mxshim_fail(MXSHIM_CANNOT_OPEN, cause.c_str());
      }
      if (const int status = choose_name(name, file)) return status;
    }
    return open_name(name, handle);
  });
}

void *mxshim_dlsym(void *handle, const char *name) { return dlsym(handle, name); }
