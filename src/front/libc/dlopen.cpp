// A program that loads libibverbs by name gets this library in its place.

#include <cstring>
#include <string_view>

#include "front/libc/next.hpp"

namespace verbena::front {

/// Returned in two registers, from which dlopen_jump.S makes the call.
struct LoaderCall {
  const char* file;
  void* (*function)(const char*, int);
};

extern "C" [[gnu::used]] LoaderCall verbena_plan_dlopen(const char* file) {
  if (file != nullptr) {
    const char* const slash = std::strrchr(file, '/');
    Dl_info self{};
    if (std::string_view{slash != nullptr ? slash + 1 : file}.starts_with("libibverbs.so") &&
        dladdr(reinterpret_cast<void*>(&verbena_plan_dlopen), &self) != 0) {
      file = self.dli_fname;
    }
  }
  return {file, NEXT(dlopen)};
}

}  // namespace verbena::front
