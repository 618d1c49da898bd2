#pragma once

#include "fabric/daemon/ucma/cm_id.hpp"

/// Builds the rdma_cm events that a program receives, and their explanations.
namespace verbena::ucma {

/// Queues a connect request event on the listener. `new_id` must already have the peer's
/// parameters.
void report_connect_request(CmId& listener, CmId& new_id);

/// An event about an id. `status` is a negative errno, or a REJ reason or SIDR status.
PendingEvent event_for(CmId& id, EventType type, int status = 0, std::string explanation = {});

/// Converts a CM event to an rdma_cm event. It stores the parameters of a REP in the id.
PendingEvent to_ucma_event(CmId& id, const cm::Event& event);

}  // namespace verbena::ucma
