#pragma once

#include "fabric/daemon/ucma/identifier.hpp"

/// What a program chooses for an id.
namespace verbena::ucma {

Result<cm::Transport> transport_for(const rdma_ucm_create_id& wanted);
Result<> set_option(Identifier& id, const rdma_ucm_set_option& wanted);

}  // namespace verbena::ucma
