#define FMT_HEADER_ONLY
#include "base/text.hpp"

#include <fmt/format.h>

namespace verbena {

std::string vtext(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

}  // namespace verbena
