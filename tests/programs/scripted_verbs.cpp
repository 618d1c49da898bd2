// Does what each line of its input says, and answers with a line. A line is a command, the name of
// a QP and a number. Each QP has its own CQ. scripted.py drives it.

#include <future>
#include <iostream>
#include <map>

#include "verbs/side.hpp"

namespace verbs_test {
namespace {

constexpr ibv_gid kGroup{.raw = {0xFF, 0x12, 0x40, 0x1B, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 3}};
constexpr std::uint16_t kGroupLid = 0xC001;

bool is_ud(const Side& side) { return side.options.type == IBV_QPT_UD; }
Range outgoing(const Side& side) { return {1 << 17, is_ud(side) ? 500U : 60'000U}; }
Range incoming(const Side& side) { return {is_ud(side) ? kGrhSize : 0, outgoing(side).size}; }

void post_message(Side& side, std::uint32_t seed) {
  fill(side.bytes(outgoing(side)), seed);
  need(side.post(IBV_WR_SEND, outgoing(side)));
}

std::string check_message(Side& side, std::uint32_t seed) {
  const ibv_wc_status status = side.await().status;
  if (status == IBV_WC_SUCCESS && !is_filled(side.bytes(incoming(side)), seed))
    return "wrong bytes";
  return ibv_wc_status_str(status);
}

/// The peer is on the same device of the same fabric, so its QP number is all that differs.
void connect_to(Side& side, std::uint32_t qpn) {
  Address peer = side.address();
  peer.qpn = qpn;
  side.connect(peer);
}

class Interpreter {
 public:
  std::string run(const std::string& command, const std::string& name, std::uint32_t number) {
    if (command == "create_rc") return create(name, {});
    if (command == "create_impatient_rc") return create(name, {.timeout = 14, .retries = 3});
    if (command == "create_ud") return create(name, {.type = IBV_QPT_UD});

    Side& side = sides_.at(name);
    if (command == "complete") return ibv_wc_status_str(side.await().status);
    if (command == "check") return check_message(side, number);
    if (command == "resize_cq") return strerror(ibv_resize_cq(side.cq, static_cast<int>(number)));
    if (command == "finish_attaching") return strerror(attaching_.get());

    if (command == "connect") {
      connect_to(side, number);
    } else if (command == "address") {
      side.peer.qpn = number;
    } else if (command == "post_send") {
      post_message(side, number);
    } else if (command == "post_receive") {
      need(side.post_receive({side.sge({0, kGrhSize + incoming(side).size})}));
    } else if (command == "move_to_err") {
      need(side.move_to(IBV_QPS_ERR));
    } else if (command == "start_attaching") {
      attaching_ = std::async(std::launch::async, ibv_attach_mcast, side.qp, &kGroup, kGroupLid);
    } else if (command == "destroy") {
      sides_.erase(name);
    } else {
      throw std::runtime_error{"no such command: " + command};
    }
    return "done";
  }

 private:
  std::string create(const std::string& name, Options options) {
    options.pd = device_.pd;
    return std::to_string(sides_.try_emplace(name, options).first->second.qp->qp_num);
  }

  SharedDevice device_;
  std::map<std::string, Side> sides_;
  std::future<int> attaching_;
};

}  // namespace
}  // namespace verbs_test

int main() try {
  verbs_test::Interpreter interpreter;
  std::string command;
  std::string name;
  for (std::uint32_t number = 0; std::cin >> command >> name >> number;)
    std::cout << interpreter.run(command, name, number) << std::endl;
} catch (const std::exception& error) {
  std::cout << error.what() << std::endl;
  return 1;
}
