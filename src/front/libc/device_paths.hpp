#pragma once

#include <string>

namespace verbena::front {

/// A path as the program gave it or, if it is one of those where RDMA devices appear, its place in
/// the generated tree. For any other path it takes no lock and allocates nothing.
class RedirectedPath {
 public:
  explicit RedirectedPath(const char* path);

  const char* get() const { return redirected_.empty() ? path_ : redirected_.c_str(); }
  bool is_redirected() const { return !redirected_.empty(); }

  /// Turns a resolved path inside the tree back into the one that the program knows, in place.
  char* restore(char* resolved) const;

 private:
  const char* path_;
  std::string redirected_;
  std::size_t root_size_ = 0;
};

}  // namespace verbena::front
