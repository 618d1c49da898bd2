#pragma once

namespace verbena {

/// Links one object into an IntrusiveList. It unlinks itself when it is destroyed.
template <class T>
class ListHook {
 public:
  explicit ListHook(T* owner) : owner_{owner} {}
  ListHook(const ListHook&) = delete;
  ListHook& operator=(const ListHook&) = delete;
  ~ListHook() { unlink(); }

  bool is_linked() const { return next_ != this; }
  void unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  template <class>
  friend class IntrusiveList;

  T* owner_;
  ListHook* previous_ = this;
  ListHook* next_ = this;
};

/// A first-in, first-out queue that never allocates and holds each object at most once.
template <class T>
class IntrusiveList {
 public:
  bool empty() const { return !end_.is_linked(); }
  T& front() const { return *end_.next_->owner_; }

  /// It stays where it is if it is in a list already.
  void push_back(ListHook<T>& hook) {
    if (hook.is_linked()) return;
    hook.previous_ = end_.previous_;
    hook.next_ = &end_;
    end_.previous_->next_ = &hook;
    end_.previous_ = &hook;
  }
  T& pop_front() {
    T& first = front();
    end_.next_->unlink();
    return first;
  }

  /// `visit` may unlink the object that it is given.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const ListHook<T>* next = end_.next_; next != &end_;) {
      T& object = *next->owner_;
      next = next->next_;
      visit(object);
    }
  }

 private:
  ListHook<T> end_{nullptr};
};

}  // namespace verbena
