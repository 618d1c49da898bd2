#pragma once

#include <map>

#include "front/context.hpp"

namespace verbena::front {

class SharedQp;

/// This process's part of an XRC domain, however many times it has opened it.
/// The adapter's lifecycle lock guards it, except where noted.
struct XrcDomain {
  ~XrcDomain() { adapter().workers().remove_user(affinity.workers); }

  std::string name;     ///< Of the daemon's set of its processes. Empty if no file names it.
  os::Descriptor file;  ///< Held so that its inode number is not reused.
  unsigned handles = 0;
  WorkerAffinity affinity;  ///< One worker has all its receive QPs.
  XrcSrqs srqs;             ///< It changes only while the adapter is locked whole.
  std::map<Qpn, std::weak_ptr<SharedQp>> receivers;

  /// The daemon's set that says that a receive QP is in the domain.
  std::string name_of(Qpn receiver) const { return text("QP {:#x} in {}", receiver, name); }
};

class Xrcd final : public Resource, public ibv_xrcd {
 public:
  static constexpr Kind kKind{"XRC domain", limits::kDomains};

  Xrcd(Context& device, std::shared_ptr<XrcDomain> domain)
      : Resource{device, kKind}, ibv_xrcd{device.handle()}, domain_{std::move(domain)} {}

  XrcDomain& domain() const { return *domain_; }
  Result<> retire(bool is_forced) override;

 private:
  std::shared_ptr<XrcDomain> domain_;
};

}  // namespace verbena::front
