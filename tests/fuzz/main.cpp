// libFuzzer's way in. FUZZ_TARGET names the target.

#include "fuzz/targets.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using namespace verbena::fuzz;
  static const Target target = [] {
    const char* const wanted = std::getenv("FUZZ_TARGET");
    for (const auto& [name, function] : kTargets) {
      if (wanted != nullptr && name == wanted) return function;
    }
    std::abort();
  }();
  target(Input{{bytes, size}});
  return 0;
}
