#pragma once

#include <infiniband/verbs.h>

#include "base/result.hpp"

namespace verbena {

/// Checks that a queue pair may go from one state to another with the attributes in `mask`.
Result<> check_transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, unsigned mask);

/// The same on iWARP, where a QP is idle up to RTR, and its connection takes it to RTS.
Result<> check_iwarp_transition(ibv_qp_state from, ibv_qp_state to, unsigned mask);

}  // namespace verbena
