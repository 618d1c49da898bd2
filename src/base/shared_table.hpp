#pragma once

#include <map>
#include <memory>

namespace verbena {

/// Objects by key, each of which is there for just as long as someone uses it. The table must
/// outlive them.
template <class Key, class T>
class SharedTable {
 public:
  SharedTable() = default;
  SharedTable(const SharedTable&) = delete;
  SharedTable& operator=(const SharedTable&) = delete;

  std::size_t size() const { return entries_.size(); }

  /// Null if there is none.
  std::shared_ptr<T> find(const Key& key) const {
    const auto found = entries_.find(key);
    return found != entries_.end() ? found->second.lock() : nullptr;
  }

  /// The arguments are for T's constructor, in case there is none yet.
  template <class... Args>
  std::shared_ptr<T> find_or_make(const Key& key, Args&&... arguments) {
    if (auto found = find(key)) return found;
    std::shared_ptr<T> made{new T(std::forward<Args>(arguments)...), [this, key](const T* unused) {
                              entries_.erase(key);
                              delete unused;
                            }};
    entries_[key] = made;
    return made;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [key, entry] : entries_) visit(*entry.lock());
  }

 private:
  std::map<Key, std::weak_ptr<T>> entries_;
};

}  // namespace verbena
