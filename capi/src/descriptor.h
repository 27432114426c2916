#pragma once

#include <memory>
#include <vector>

#include "libraries.h"

namespace cobia {

// A descriptor of cuDNN's backend. Copies share it, and it keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  explicit Descriptor(int kind) : state_(std::make_shared<State>()) {
    CUDNN(cudnnBackendCreateDescriptor, kind, &state_->pointer);
  }

  void* pointer() const { return state_->pointer; }

  Descriptor& set_array(int name, int type, int64_t count, const void* values) {
    CUDNN(cudnnBackendSetAttribute, pointer(), name, type, count, values);
    return *this;
  }

  template <class T> Descriptor& set(int name, int type, T value) { return set_array(name, type, 1, &value); }

  Descriptor& set(int name, const std::vector<int64_t>& values) {
    return set_array(name, CUDNN_TYPE_INT64, values.size(), values.data());
  }

  Descriptor& set(int name, const std::vector<Descriptor>& others) {
    std::vector<void*> pointers;
    for (const Descriptor& other : others) {
      state_->referents.push_back(other.state_);
      pointers.push_back(other.pointer());
    }
    return set_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, pointers.size(), pointers.data());
  }

  Descriptor& set(int name, const Descriptor& other) { return set(name, std::vector{other}); }

  Descriptor& finalize() {
    CUDNN(cudnnBackendFinalize, pointer());
    return *this;
  }

  // Returns how many values there are. With no capacity, how many there can be.
  int64_t get_array(int name, int type, int64_t capacity, void* values) const {
    int64_t count = 0;
    CUDNN(cudnnBackendGetAttribute, pointer(), name, type, capacity, &count, values);
    return count;
  }

  template <class T = int64_t> T get(int name, int type = CUDNN_TYPE_INT64) const {
    T value{};
    get_array(name, type, 1, &value);
    return value;
  }

  // Up to `capacity` of the descriptors that an attribute holds.
  std::vector<Descriptor> parts(int name, int kind, size_t capacity) const {
    std::vector<Descriptor> found;
    std::vector<void*> pointers;
    while (found.size() < capacity) {
      found.emplace_back(kind).state_->referents.push_back(state_);
      pointers.push_back(found.back().pointer());
    }
    size_t count = capacity ? get_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, capacity, pointers.data()) : 0;
    while (found.size() > count) found.pop_back();
    return found;
  }

 private:
  struct State {
    void* pointer = nullptr;
    std::vector<std::shared_ptr<State>> referents;

    ~State() {
      if (pointer) cudnn().cudnnBackendDestroyDescriptor(pointer);
    }
  };

  std::shared_ptr<State> state_;
};

}  // namespace cobia
