#pragma once

#include <infiniband/verbs.h>

#include <string>

/// The constants of verbs.h, by the names that a programmer would search for.
namespace verbena {

[[gnu::cold, gnu::noinline]] const char* name(ibv_qp_state state);
[[gnu::cold, gnu::noinline]] const char* name(ibv_qp_type type);
[[gnu::cold, gnu::noinline]] const char* name(ibv_wr_opcode opcode);
[[gnu::cold, gnu::noinline]] const char* name(ibv_wc_status status);

/// "IBV_QP_AV, IBV_QP_PORT".
[[gnu::cold, gnu::noinline]] std::string attribute_names(unsigned mask);

/// "IBV_ACCESS_REMOTE_WRITE".
[[gnu::cold, gnu::noinline]] std::string access_names(unsigned mask);

}  // namespace verbena
