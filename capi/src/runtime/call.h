// A stored call, loaded on a GPU. It is enqueued only while a graph is captured, and once on trial.
#pragma once

#include <span>

#include "manifest.h"
#include "resources.h"
#include "session.h"

namespace cobia::runtime {

struct Operand {
  DeviceAddress address;
  bool is_read_only = false;  // Nothing in the graph writes into its buffer.
};

struct Site {
  std::span<const Operand> operands;  // A library's workspace is the last.
  void* stream;
  Session& session;
  DeviceAddress bad_index = 0;  // Where a kernel reports an index that is out of range.
};

class Call {
 public:
  virtual ~Call() = default;
  virtual void enqueue(const Site& site) = 0;

  size_t larger_workspace = 0;  // The bytes that its engine needs here, if the file has too few.
  bool is_replaced = false;     // The heuristics chose its engine.
};

// Launches a library's call on scratch memory, since an engine may build and still fail.
class Trial {
 public:
  Trial(size_t largest_operand, Session& session, void* stream)
      : session(session), stream(stream), largest_operand_(largest_operand) {}

  void run(Call& call, size_t operands, size_t workspace_bytes) {
    if (!scratch_) {
      scratch_ = DeviceMemory(largest_operand_);
      fill(scratch_.at(0), 0, largest_operand_, stream);
    }
    const DeviceMemory workspace(workspace_bytes);
    std::vector<Operand> addresses(operands, {scratch_.at(0)});
    addresses.push_back({workspace.at(0)});
    call.enqueue({addresses, stream, session});
    DRIVER(cuStreamSynchronize, stream);
  }

  Session& session;
  void* const stream;

 private:
  size_t largest_operand_;
  DeviceMemory scratch_;
};

// `is_as_tuned`: the library's version and the GPU's architecture are those in the file.
std::unique_ptr<Call> load_call(const CudnnProblem& problem, bool is_as_tuned, Trial& trial);
std::unique_ptr<Call> load_call(const CublasLtProblem& problem, bool is_as_tuned, Trial& trial, void* handle);

}  // namespace cobia::runtime
