// Connects and disconnects as often as each line of its input says, and then answers with a line.

#include <iostream>

#include "rdmacm/channel.hpp"

namespace verbs_test {
namespace {

void cycle(Channel& server, Channel& client, std::uint16_t port) {
  rdma_cm_id* const active = with_qp(client.route_to("127.0.0.1", port));
  need(error_of(rdma_connect(active, nullptr)));
  rdma_cm_id* const passive = with_qp(server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  need(error_of(rdma_accept(passive, nullptr)));
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  need(error_of(rdma_disconnect(active)));
  server.expect(RDMA_CM_EVENT_DISCONNECTED);
  server.destroy(passive);
  client.expect(RDMA_CM_EVENT_DISCONNECTED);

  // The port that it used must be free at once.
  const std::uint16_t used = ntohs(rdma_get_src_port(active));
  client.destroy(active);
  need(error_of(rdma_bind_addr(client.create(), SocketAddress{"0.0.0.0", used}.get())));
}

}  // namespace
}  // namespace verbs_test

int main() try {
  verbs_test::Channel server;
  const std::uint16_t port = server.listen("127.0.0.1");
  for (int cycles = 0; std::cin >> cycles; std::cout << "done" << std::endl) {
    for (; cycles > 0; --cycles) {
      verbs_test::Channel client;
      verbs_test::cycle(server, client, port);
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
