#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>

namespace verbena {

/// One of the rates that a path can have.
struct Rate {
  int rate;      ///< An ibv_rate.
  int multiple;  ///< Of 2.5 Gb/s, or -1 where libibverbs has none.
  int megabits;
};

inline constexpr auto kRates = std::to_array<Rate>({
    {IBV_RATE_2_5_GBPS, 1, 2'500},        {IBV_RATE_5_GBPS, 2, 5'000},
    {IBV_RATE_10_GBPS, 4, 10'000},        {IBV_RATE_14_GBPS, -1, 14'062},
    {IBV_RATE_20_GBPS, 8, 20'000},        {IBV_RATE_25_GBPS, -1, 25'781},
    {IBV_RATE_28_GBPS, 11, 28'125},       {IBV_RATE_30_GBPS, 12, 30'000},
    {IBV_RATE_40_GBPS, 16, 40'000},       {IBV_RATE_50_GBPS, 20, 53'125},
    {IBV_RATE_56_GBPS, -1, 56'250},       {IBV_RATE_60_GBPS, 24, 60'000},
    {IBV_RATE_80_GBPS, 32, 80'000},       {IBV_RATE_100_GBPS, -1, 103'125},
    {IBV_RATE_112_GBPS, -1, 112'500},     {IBV_RATE_120_GBPS, 48, 120'000},
    {IBV_RATE_168_GBPS, -1, 168'750},     {IBV_RATE_200_GBPS, -1, 206'250},
    {IBV_RATE_300_GBPS, -1, 309'375},     {IBV_RATE_400_GBPS, 160, 425'000},
    {IBV_RATE_600_GBPS, 240, 637'500},    {IBV_RATE_800_GBPS, 320, 850'000},
    {IBV_RATE_1200_GBPS, 480, 1'275'000},
});

inline Rate find_rate(int Rate::*field, int value) {
  const auto* const found = std::ranges::find(kRates, value, field);
  return found != kRates.end() ? *found : Rate{IBV_RATE_MAX, -1, -1};
}

}  // namespace verbena
