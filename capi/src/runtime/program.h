// A file on a GPU: the weights, kernels and engines that all its instances share.
#pragma once

#include <deque>
#include <mutex>

#include "cobia.h"
#include "launch.h"

namespace cobia::runtime {

// An instance's memory, as a graph sees it.
struct Bases {
  std::span<const DeviceAddress> ports;
  DeviceAddress own;  // Of its `instance_bytes`.
  DeviceAddress bad_index;
};

// Destroy it with `context` current. The views in its manifest last only while it is made.
class Program {
 public:
  Program(Manifest manifest, void* context, Session& session);

  // Records an entry's commands on these addresses. Threads take turns.
  GraphExec capture(const Entry& entry, const Bases& bases, Session& session) const;

  void reset(DeviceAddress own, void* stream) const;
  void seed(DeviceAddress own, int64_t seed, void* stream) const;

  // Where an entry's inputs and outputs are copied to and from. All entries have the same room.
  std::vector<DeviceAddress> staging(const Entry& entry, DeviceAddress own) const;

  size_t shared_bytes() const { return shared_.end(); }
  size_t instance_bytes() const { return own_.end(); }
  int replaced_engines() const;

  const Manifest manifest;
  void* const context;

 private:
  struct Place {
    size_t shared;  // Of its first contents. Only a constant has one if they are zeros.
    size_t own;     // In an instance, unless it is constant.
  };
  struct DestroyCublasLt {
    void operator()(void* handle) const { cublaslt().cublasLtDestroy(handle); }
  };

  void load_blocks(void* stream);
  std::unique_ptr<Call> load(const StoredCall& stored, Trial& trial);
  void enqueue(const Entry& entry, const Bases& bases, void* stream, Session& session) const;
  Operand resolve(Pointer pointer, const Entry& entry, const Bases& bases) const;

  // The result of `work` on our kernels. On another kind of GPU, a failure is put down to that.
  template <class Work> auto naming_both_gpus(Work work) const;

  bool is_same_gpu_;
  Layout shared_, own_;
  std::vector<Place> places_;
  size_t arena_, larger_workspace_, staging_;  // In an instance.
  bool has_larger_workspace_ = false;
  DeviceMemory constants_;
  std::unique_ptr<void, DestroyCublasLt> cublaslt_;
  std::deque<Function> functions_;
  std::vector<std::unique_ptr<Call>> calls_;
  mutable std::mutex capturing_;
};

std::shared_ptr<const Program> load_program(std::string_view file);

}  // namespace cobia::runtime
