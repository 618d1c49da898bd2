#pragma once

#include <type_traits>

#include "base/congestion.hpp"
#include "base/gid.hpp"

namespace verbena {

/// A path: what goes in the IP header on RoCE, and in the local and global route headers on
/// InfiniBand.
struct AddressVector {
  Gid source;  ///< Zero, like `destination`, on an InfiniBand path with no global route header.
  Gid destination;
  std::uint32_t flow_label = 0;
  std::uint16_t source_lid = 0;  ///< Zero on RoCE.
  std::uint16_t destination_lid = 0;
  std::uint8_t service_level = 0;
  std::uint8_t static_rate = 0;  ///< An ibv_rate that the sender keeps to; 0 for none.
  std::uint8_t traffic_class = 0;
  std::uint8_t hop_limit = 0;

  bool is_global() const { return !destination.is_zero(); }
  bool has_met_congestion() const { return (traffic_class & kEcnBits) == kCongestionMet; }
  bool operator==(const AddressVector& other) const {
    return std::memcmp(this, &other, sizeof other) == 0;
  }
};

static_assert(std::has_unique_object_representations_v<AddressVector>);

}  // namespace verbena
