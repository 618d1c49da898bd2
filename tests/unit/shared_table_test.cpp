#include "base/shared_table.hpp"

#include <gtest/gtest.h>

namespace verbena {
namespace {

TEST(SharedTableTest, KeepsAnEntryUntilItsLastUserLetsGo) {
  SharedTable<int, int> table;
  auto first = table.find_or_make(1, 10);
  auto second = table.find_or_make(1, 11);
  const auto other = table.find_or_make(2, 20);
  EXPECT_EQ(first, second);
  first.reset();
  EXPECT_EQ(table.find(1), second);
  EXPECT_EQ(table.size(), 2);

  second.reset();
  EXPECT_EQ(table.find(1), nullptr);
  EXPECT_EQ(table.size(), 1);
  EXPECT_EQ(table.find(2), other);
  EXPECT_EQ(*table.find_or_make(1, 12), 12);
}

}  // namespace
}  // namespace verbena
