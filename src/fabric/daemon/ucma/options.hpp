#pragma once

#include "fabric/daemon/ucma/cm_id.hpp"

/// The transport and the options of an id.
namespace verbena::ucma {

Result<cm::Transport> transport_for(const rdma_ucm_create_id& cmd);
Result<> set_option(CmId& id, const rdma_ucm_set_option& cmd);

}  // namespace verbena::ucma
