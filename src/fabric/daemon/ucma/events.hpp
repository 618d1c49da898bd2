#pragma once

#include "fabric/daemon/ucma/identifier.hpp"

/// What a program is told of its ids, and the explanations that go with it.
namespace verbena::ucma {

/// Tells a listener of the id that a request has brought, which has the peer's terms.
void announce(Identifier& listener, Identifier& newcomer);

/// An event about an id. `status` is a negative errno, or a reason of the protocol's.
PendingEvent event_for(Identifier& id, EventType type, int status = 0,
                       std::string explanation = {});

/// What has happened to the id's connection. The id takes on the terms that a reply brings.
PendingEvent translate(Identifier& id, const cm::Event& event);

}  // namespace verbena::ucma
