#include <gtest/gtest.h>

#include "fabric/config/ports.hpp"

namespace verbena {
namespace {

TEST(Settings, CaseSpacesAndLineEndsMakeNoDifference) {
  const auto clean = Settings::from_variables(
      {{"VERBENA_DEVICE", "a,b"}, {"VERBENA_QUIET", "1"}, {"VERBENA_LINK", "ib"}});
  const auto typed = Settings::from_variables({{"VERBENA_DEVICE", " a , b,\r"},
                                               {"VERBENA_QUIET", "Yes\r\n"},
                                               {"VERBENA_LINK", " IB"},
                                               {"VERBENA_WIRE", "OFF"}});
  EXPECT_EQ(typed.value().to_variables(), clean.value().to_variables());
  EXPECT_EQ(clean->devices, (std::vector<std::string>{"a", "b"}));
}

TEST(Settings, AMistakeIsNamed) {
  const auto reason = [](const Settings::Variables& variables) {
    const auto ports = Settings::from_variables(variables).and_then(describe_ports);
    return ports ? "accepted" : ports.error().reason;
  };
  EXPECT_EQ(reason({{"VERBENA_WIRE", "maybe"}}), "VERBENA_WIRE is \"maybe\"; use 1 or 0");
  EXPECT_TRUE(
      reason({{"VERBENA_DEVICE", "../etc"}}).starts_with("--device \"../etc\": a name has"));
  EXPECT_TRUE(reason({{"VERBENA_DEVICE", "a,a"}}).starts_with("two devices are named a"));
  EXPECT_TRUE(
      reason({{"VERBENA_NETDEV", "nothing9"}}).starts_with("--netdev nothing9: there is no such"));
  EXPECT_TRUE(
      reason({{"VERBENA_LINK", "ib"}, {"VERBENA_WIRE", "1"}}).starts_with("--link ib joins local"));
}

TEST(Ports, AGidKeepsItsIndexWhileOthersComeAndGo) {
  const Gid first = Gid::from_ipv4(1), second = Gid::from_ipv4(2), third = Gid::from_ipv4(3),
            six{{0x20, 1}};
  Port port{.netdev = "cable"};
  const auto table_with = [&](std::vector<Gid> addresses) {
    refresh_port(port, {{.name = "cable", .addresses = std::move(addresses)}});
    std::vector<Gid> table;
    for (const GidEntry& entry : port.gids) table.push_back(entry.gid);
    return table;
  };
  EXPECT_EQ(table_with({first, six}), (std::vector{first, first, six}));
  EXPECT_EQ(table_with({first, second, six}), (std::vector{first, first, six, second}));
  EXPECT_EQ(table_with({second}), (std::vector{Gid{}, Gid{}, Gid{}, second}));
  EXPECT_EQ(table_with({second, six}), (std::vector{Gid{}, Gid{}, six, second}));
  EXPECT_EQ(table_with({second, third, six}), (std::vector{third, third, six, second}));
}

TEST(Ports, EachDeviceHasItsOwnGuidAndAddress) {
  const auto ports = describe_ports({.devices = {"a", "b"}}).value();
  EXPECT_NE(ports[0].guid, ports[1].guid);
  EXPECT_EQ(to_string(ports[0].gids[0].gid), "127.0.0.1");
  EXPECT_EQ(to_string(ports[0].gids[1].gid), "127.0.0.1");
  EXPECT_EQ(to_string(ports[1].gids[0].gid), "127.0.0.2");
}

}  // namespace
}  // namespace verbena
