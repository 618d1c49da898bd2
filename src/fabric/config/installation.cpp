#include "fabric/config/installation.hpp"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "os/descriptor.hpp"

namespace verbena {
namespace {

/// The folder that holds bin/ and lib/, whichever of the two this code was linked into.
std::filesystem::path prefix() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&prefix), &symbol, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const char* const file = object->l_name[0] != '\0' ? object->l_name : "/proc/self/exe";
  std::error_code ignored;
  return std::filesystem::canonical(file, ignored).parent_path().parent_path();
}

}  // namespace

std::string command_path() { return prefix() / "bin/verbena"; }

Result<std::string> preloadable_library() {
  const std::string library = prefix() / "lib/libverbena.so";
  if (access(library.c_str(), R_OK) != 0) return os::failed_to(text("read {}", library));
  if (library.find_first_of(" :") != std::string::npos) {
    return refuse(EINVAL,
                  "LD_PRELOAD cannot name \"{}\"; move Verbena to a path without spaces or colons",
                  library);
  }
  return library;
}

}  // namespace verbena
