// A program's state, its arena and its graphs, for one thread at a time.
#pragma once

#include "program.h"

namespace cobia::runtime {

// The caller's pointers for one call of an entry.
struct Arguments {
  size_t entry;
  const void* const* inputs;
  void* const* outputs;
};

// Use it, and destroy it, with its program's context current.
class Instance {
 public:
  Instance(std::shared_ptr<const Program> program, Session& session);

  void run(const Arguments& arguments, void* stream);
  void bind(const Arguments& arguments, Session& session);
  void unbind(size_t entry) { graphs_[entry].bound.clear(); }
  void reset(void* stream) { program->reset(memory_.at(0), stream); }
  void seed(int64_t seed, void* stream) { program->seed(memory_.at(0), seed, stream); }
  void synchronize(void* stream);

  const std::shared_ptr<const Program> program;

 private:
  struct Captured {
    std::vector<DeviceAddress> ports;
    GraphExec graph;
  };
  struct Graphs {
    Captured staged;
    std::vector<Captured> bound;  // Each with the caller's pointers, null ones too.
  };

  DeviceAddress given(const Arguments& arguments, size_t port) const;
  const Captured* binding_for(const Arguments& arguments) const;
  void report_bad_index();

  DeviceMemory memory_;
  PinnedMemory bad_index_;  // The size of a dimension, which is also the flag, and the index.
  DeviceAddress bad_index_on_device_;
  std::vector<Graphs> graphs_;  // By entry.
};

}  // namespace cobia::runtime
