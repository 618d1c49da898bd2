// The functions of libc that take a path. Each does what it always did, on a redirected path.
// On the 64-bit machines that we support, a name with "64" is the same function as one without.

#undef _FORTIFY_SOURCE

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/xattr.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "front/libc/device_paths.hpp"
#include "front/libc/next.hpp"
#include "front/ucma.hpp"
#include "front/verb.hpp"

static_assert(sizeof(long) == 8);

using verbena::front::RedirectedPath;

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier, cert-dcl*,
// readability-inconsistent-*)

/// Defines `name` with these parameters, one of which is `path`, to pass on these arguments.
#define WRAP(Result, name, parameters, ...) \
  VERBENA_EXPORT Result name parameters {   \
    const RedirectedPath redirected{path};  \
    path = redirected.get();                \
    return NEXT(name)(__VA_ARGS__);         \
  }

// Opening

namespace {

bool is_cm_device(const char* path) {
  return path != nullptr && std::string_view{path} == verbena::front::ucma::kDevicePath;
}

/// The mode is there only when a file may be created.
mode_t take_mode(int flags, va_list arguments) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
}

}  // namespace

VERBENA_EXPORT int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = take_mode(flags, arguments);
  va_end(arguments);
  if (is_cm_device(path)) return verbena::front::ucma::open_channel(flags);
  return NEXT(open)(RedirectedPath{path}.get(), flags, mode);
}

VERBENA_EXPORT int openat(int folder, const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = take_mode(flags, arguments);
  va_end(arguments);
  if (is_cm_device(path)) return verbena::front::ucma::open_channel(flags);
  return NEXT(openat)(folder, RedirectedPath{path}.get(), flags, mode);
}

VERBENA_EXPORT int __open_2(const char* path, int flags) { return open(path, flags, 0); }
VERBENA_EXPORT int __openat_2(int folder, const char* path, int flags) {
  return openat(folder, path, flags, 0);
}

WRAP(FILE*, fopen, (const char* path, const char* mode), path, mode)
WRAP(FILE*, freopen, (const char* path, const char* mode, FILE* stream), path, mode, stream)

ALIAS(open64, open)
ALIAS(openat64, openat)
ALIAS(__open64_2, __open_2)
ALIAS(__openat64_2, __openat_2)
ALIAS(fopen64, fopen)
ALIAS(freopen64, freopen)

// Asking about a file

WRAP(int, stat, (const char* path, struct stat* out), path, out)
WRAP(int, lstat, (const char* path, struct stat* out), path, out)
WRAP(int, fstatat, (int folder, const char* path, struct stat* out, int flags), folder, path, out,
     flags)
WRAP(int, statx, (int folder, const char* path, int flags, unsigned mask, struct statx* out),
     folder, path, flags, mask, out)
WRAP(int, statfs, (const char* path, struct statfs* out), path, out)
WRAP(int, access, (const char* path, int mode), path, mode)
WRAP(int, eaccess, (const char* path, int mode), path, mode)
WRAP(int, faccessat, (int folder, const char* path, int mode, int flags), folder, path, mode, flags)
WRAP(ssize_t, getxattr, (const char* path, const char* name, void* out, size_t size), path, name,
     out, size)
WRAP(ssize_t, lgetxattr, (const char* path, const char* name, void* out, size_t size), path, name,
     out, size)
WRAP(ssize_t, listxattr, (const char* path, char* out, size_t size), path, out, size)
WRAP(ssize_t, llistxattr, (const char* path, char* out, size_t size), path, out, size)

// Programs built for a glibc before 2.33 call these, with a version that can only be ours.
VERBENA_EXPORT int __xstat(int /*version*/, const char* path, struct stat* out) {
  return stat(path, out);
}
VERBENA_EXPORT int __lxstat(int /*version*/, const char* path, struct stat* out) {
  return lstat(path, out);
}
VERBENA_EXPORT int __fxstatat(int /*version*/, int folder, const char* path, struct stat* out,
                              int flags) {
  return fstatat(folder, path, out, flags);
}

ALIAS(stat64, stat)
ALIAS(lstat64, lstat)
ALIAS(fstatat64, fstatat)
ALIAS(statfs64, statfs)
ALIAS(euidaccess, eaccess)
ALIAS(__xstat64, __xstat)
ALIAS(__lxstat64, __lxstat)
ALIAS(__fxstatat64, __fxstatat)

// Links

WRAP(ssize_t, readlink, (const char* path, char* out, size_t size), path, out, size)
WRAP(ssize_t, readlinkat, (int folder, const char* path, char* out, size_t size), folder, path, out,
     size)
WRAP(ssize_t, __readlink_chk, (const char* path, char* out, size_t size, size_t buffer_size), path,
     out, size, buffer_size)
WRAP(ssize_t, __readlinkat_chk,
     (int folder, const char* path, char* out, size_t size, size_t buffer_size), folder, path, out,
     size, buffer_size)

VERBENA_EXPORT char* realpath(const char* path, char* out) {
  const RedirectedPath redirected{path};
  return redirected.restore(NEXT(realpath)(redirected.get(), out));
}

VERBENA_EXPORT char* __realpath_chk(const char* path, char* out, size_t buffer_size) {
  const RedirectedPath redirected{path};
  return redirected.restore(NEXT(__realpath_chk)(redirected.get(), out, buffer_size));
}

VERBENA_EXPORT char* canonicalize_file_name(const char* path) { return realpath(path, nullptr); }

// Folders

WRAP(DIR*, opendir, (const char* path), path)
WRAP(int, chdir, (const char* path), path)
WRAP(int, scandir,
     (const char* path, dirent*** out, int (*keep)(const dirent*),
      int (*order)(const dirent**, const dirent**)),
     path, out, keep, order)

/// libc's own calls do not come through us, so glob is given ours to use.
VERBENA_EXPORT int glob(const char* pattern, int flags, int (*on_error)(const char*, int),
                        glob_t* out) {
  if ((flags & GLOB_ALTDIRFUNC) == 0 && RedirectedPath{pattern}.is_redirected()) {
    flags |= GLOB_ALTDIRFUNC;
    out->gl_opendir = [](const char* path) -> void* { return opendir(path); };
    out->gl_readdir = [](void* folder) { return readdir(static_cast<DIR*>(folder)); };
    out->gl_closedir = [](void* folder) { closedir(static_cast<DIR*>(folder)); };
    out->gl_stat = stat;
    out->gl_lstat = lstat;
  }
  return NEXT(glob)(pattern, flags, on_error, out);
}

ALIAS(scandir64, scandir)
ALIAS(glob64, glob)

// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier, cert-dcl*,
// readability-inconsistent-*)
