#pragma once

namespace verbena {

/// One object's place in a WaitingLine. It leaves the line when it is destroyed.
template <class T>
class Place {
 public:
  explicit Place(T* owner) : owner_{owner} {}
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place() { leave(); }

  bool is_waiting() const { return next_ != this; }
  void leave() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  template <class>
  friend class WaitingLine;

  T* owner_;
  Place* previous_ = this;
  Place* next_ = this;
};

/// A first-in, first-out queue that never allocates and holds each object at most once.
template <class T>
class WaitingLine {
 public:
  bool empty() const { return !end_.is_waiting(); }
  T& front() const { return *end_.next_->owner_; }

  /// Goes to the back, unless it is already waiting.
  void join(Place<T>& place) {
    if (place.is_waiting()) return;
    place.previous_ = end_.previous_;
    place.next_ = &end_;
    end_.previous_->next_ = &place;
    end_.previous_ = &place;
  }
  T& pop() {
    T& first = front();
    end_.next_->leave();
    return first;
  }

 private:
  Place<T> end_{nullptr};
};

}  // namespace verbena
