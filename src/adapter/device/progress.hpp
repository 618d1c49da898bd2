#pragma once

namespace verbena {

/// What one step got done.
struct Progress {
  bool has_worked = false;
  bool served_one_sided = false;  ///< A request came that the program will never hear of.
};

}  // namespace verbena
