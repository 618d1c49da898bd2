// The data path's way in. Handles are trusted here, as they are by every card's library.

#include "front/qp.hpp"

namespace verbena::front {
namespace {

/// Posts each request of a list until one is refused, and leaves `request` at that one.
template <class Request, class Post>
Result<> post_each(Request*& request, Post post) {
  for (; request != nullptr; request = request->next) VERBENA_CHECK(post(*request));
  return {};
}

template <class Request>
int finish(std::string_view verb, const Resource& queue, Result<> result, Request* refused,
           Request** bad) {
  if (result) [[likely]]
    return 0;
  if (bad != nullptr) *bad = refused;
  return report(verb, about(queue, std::move(result)).error());
}

/// A stopped queue pair still flushes what it is given, even once its device has failed.
Result<QueuePair*> postable(const Qp& handle) {
  VERBENA_TRY(qp, handle.queue_pair());
  if (qp->state() != IBV_QPS_ERR) VERBENA_CHECK(engine().check_live(*qp));
  return qp;
}

Result<> noted(Result<> posted, const ReceiveQueue* queue, const ibv_recv_wr& request) {
  if (engine().sanitizer() != nullptr && posted) [[unlikely]]
    engine().sanitizer()->on_post(*queue, request);
  return posted;
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad) {
  Result<> result = post_sends(Qp::of(qp), request, Posting::list);
  return finish("ibv_post_send", Qp::of(qp), std::move(result), request, bad);
}

int bind_mw(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  ibv_send_wr request{
      .wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind->send_flags};
  request.bind_mw = {window, ibv_inc_rkey(window->rkey), bind->bind_info};
  ibv_send_wr* list = &request;
  Result<> result = post_sends(Qp::of(qp), list, Posting::type_1_bind);
  if (result) window->rkey = request.bind_mw.rkey;
  return finish<ibv_send_wr>("ibv_bind_mw", Qp::of(qp), std::move(result), nullptr, nullptr);
}

int post_recv(ibv_qp* handle, ibv_recv_wr* request, ibv_recv_wr** bad) {
  Result<> result = [&]() -> Result<> {
    VERBENA_CHECK(engine().check_call("ibv_post_recv"));
    const Engine::Hold hold{engine()};
    VERBENA_TRY(qp, postable(Qp::of(handle)));
    Result<> posted = post_each(request, [&](const ibv_recv_wr& each) {
      return noted(qp->post_receive(each), qp->receive_target(0).queue, each);
    });
    if (qp->state() == IBV_QPS_ERR) qp->settle();
    return posted;
  }();
  return finish("ibv_post_recv", Qp::of(handle), std::move(result), request, bad);
}

int post_srq_recv(ibv_srq* handle, ibv_recv_wr* request, ibv_recv_wr** bad) {
  Srq& srq = *static_cast<Srq*>(handle);
  Result<> result = [&]() -> Result<> {
    VERBENA_CHECK(engine().check_call("ibv_post_srq_recv"));
    const Engine::Hold hold{engine()};
    return post_each(request, [&](const ibv_recv_wr& each) {
      return noted(srq.queue().post(each), &srq.queue(), each);
    });
  }();
  return finish("ibv_post_srq_recv", srq, std::move(result), request, bad);
}

}  // namespace

Result<> post_sends(Qp& handle, ibv_send_wr*& request, Posting posting) {
  VERBENA_CHECK(engine().check_call("ibv_post_send"));
  const Engine::Hold hold{engine()};
  VERBENA_TRY(qp, postable(handle));
  const std::uint64_t before = qp->sends.tail();
  Result<> result = post_each(request, [&](const ibv_send_wr& each) -> Result<> {
    if (each.opcode == IBV_WR_BIND_MW && posting != Posting::type_1_bind &&
        each.bind_mw.mw != nullptr && each.bind_mw.mw->type == IBV_MW_TYPE_1) {
      return refuse(EINVAL, "the window is of type 1; bind it with ibv_bind_mw");
    }
    return qp->post_send(each);
  });
  if (!result && posting == Posting::all_or_none)
    qp->sends.unpost(static_cast<std::uint32_t>(qp->sends.tail() - before));
  engine().note_posted(*qp, before);
  engine().transmit_soon(*qp);
  return result;
}

void add_posting_operations(verbs_context& verbs) {
  verbs.context.ops.post_send = post_send;
  verbs.context.ops.post_recv = post_recv;
  verbs.context.ops.post_srq_recv = post_srq_recv;
  verbs.context.ops.bind_mw = bind_mw;
}

}  // namespace verbena::front
