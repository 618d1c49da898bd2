#pragma once

namespace verbena {

/// One object's place in a IntrusiveList. It leaves the line when it is destroyed.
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

  /// Goes to the back, unless it is already waiting.
  void push_back(ListHook<T>& place) {
    if (place.is_linked()) return;
    place.previous_ = end_.previous_;
    place.next_ = &end_;
    end_.previous_->next_ = &place;
    end_.previous_ = &place;
  }
  T& pop_front() {
    T& first = front();
    end_.next_->unlink();
    return first;
  }

 private:
  ListHook<T> end_{nullptr};
};

}  // namespace verbena
