#pragma once

#include "fabric/daemon/answer.hpp"
#include "fabric/daemon/ucma/switchboard.hpp"

namespace verbena::ucma {

/// Runs one command that a program wrote to a channel. `command` starts with its header.
Answer run_command(Switchboard& switchboard, Session& session, std::uint32_t channel,
                   Bytes command);

/// Destroys a channel and its ids.
void close_channel(Switchboard& switchboard, Session& session, std::uint32_t channel);

}  // namespace verbena::ucma
