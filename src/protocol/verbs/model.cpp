#include "protocol/verbs/model.hpp"

namespace verbena {
namespace {

constexpr auto kFeatureNames = std::to_array<std::string_view>(
    {"UC QPs", "UD QPs", "XRC", "SRQs", "resizing of SRQs", "immediate data", "atomics",
     "atomic write", "on-demand paging", "device memory", "timestamps", "ibv_wr_* calls",
     "rate limits"});

}  // namespace

Result<> Model::require(unsigned features, int code) const {
  if (has(features)) return {};
  return refuse(code, "{} has no {}; do without, or choose another --like or --link", name,
                kFeatureNames[static_cast<std::size_t>(std::countr_zero(lacks & features))]);
}

Model Model::over_iwarp() const {
  Model model = *this;
  if (name == Model{}.name) model.name = "iWARP";
  model.lacks |= kUc | kUd | kXrc | kImmediates | kAtomics | kAtomicWrite | kRateLimit;
  model.read_sges = 1;
  return model;
}

}  // namespace verbena
