#pragma once

#include "protocol/verbs/port.hpp"

namespace verbena {

/// All that ibv_modify_qp sets. It is a value, so a refused change alters nothing.
struct QpAttributes : ibv_qp_attr {
  AddressVector path;
  AddressVector alternate_path;
  bool has_alternate_path = false;

  QpAttributes() : ibv_qp_attr{} {}

  /// These attributes after a call to ibv_modify_qp.
  Result<QpAttributes> changed(const ibv_qp_attr& change, unsigned mask, ibv_qp_type type,
                               const Port& port) const;

  /// Makes the alternate path the primary one.
  void migrate();
};

}  // namespace verbena
