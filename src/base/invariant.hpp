#pragma once

#include <cstdio>
#include <cstdlib>

namespace verbena {

#ifdef VERBENA_INVARIANTS
inline constexpr bool kChecksInvariants = true;
#else
inline constexpr bool kChecksInvariants = false;  // The process is someone else's.
#endif

[[noreturn, gnu::cold]] inline void fail_invariant(const char* file, int line, const char* claim) {
  std::fprintf(stderr, "%s:%d: an invariant does not hold: %s\n", file, line, claim);
  std::abort();
}

}  // namespace verbena

/// States what no input from a program or a peer can make false. Debug and sanitizer builds check
/// it.
#define VERBENA_ASSERT(claim)                      \
  (!verbena::kChecksInvariants || (claim) ? void() \
                                          : verbena::fail_invariant(__FILE__, __LINE__, #claim))
