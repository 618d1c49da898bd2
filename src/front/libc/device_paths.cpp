#include "front/libc/device_paths.hpp"

#include <algorithm>
#include <cstring>

#include "fabric/control/client.hpp"
#include "front/verb.hpp"

namespace verbena::front {
namespace {

/// Takes the next name off a path, passing over extra slashes and dots.
std::string_view take_name(std::string_view& path) {
  std::string_view name;
  do {
    path.remove_prefix(std::min(path.find_first_not_of('/'), path.size()));
    name = path.substr(0, path.find('/'));
    path.remove_prefix(name.size());
  } while (name == ".");
  return name;
}

/// All of the kernel's RDMA classes are ours, so that the machine's real devices stay hidden.
bool is_device_path(std::string_view path) {
  const std::string_view top = take_name(path);
  if (top == "dev") return take_name(path) == "infiniband";
  if (top != "sys" || take_name(path) != "class") return false;
  const std::string_view device_class = take_name(path);
  return device_class.starts_with("infiniband") ||
         (device_class == "misc" && take_name(path) == "rdma_cm");
}

}  // namespace

RedirectedPath::RedirectedPath(const char* path) : path_{path} {
  if (path == nullptr || path[0] != '/' || !is_device_path(path)) return;
  const int saved_errno = errno;
  const auto root = run_verb([path] {
    return Settings::from_variables(Settings::environment())
        .and_then([path](const Settings& settings) {
          return control::find_tree(settings, std::strstr(path, "counters") != nullptr);
        });
  });
  if (root) {
    redirected_ = *root + path;
    root_size_ = root->size();
  } else {
    report(text("looking up {}", path), root.error());
  }
  errno = saved_errno;
}

char* RedirectedPath::restore(char* resolved) const {
  if (resolved != nullptr && is_redirected() &&
      std::strncmp(resolved, redirected_.c_str(), root_size_) == 0) {
    std::memmove(resolved, resolved + root_size_, std::strlen(resolved + root_size_) + 1);
    if (resolved[0] == '\0') std::memcpy(resolved, "/", 2);
  }
  return resolved;
}

}  // namespace verbena::front
