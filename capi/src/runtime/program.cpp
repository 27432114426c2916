#include "program.h"

#include <future>

namespace cobia::runtime {
namespace {

struct CopyCall : Call {
  explicit CopyCall(Copy stored) : stored(stored) {}
  void enqueue(const Site& site) override {
    copy(site.operands[0].address, site.operands[1].address, stored.bytes, site.stream);
  }
  Copy stored;
};

struct FillCall : Call {
  explicit FillCall(Fill stored) : stored(stored) {}
  void enqueue(const Site& site) override {
    fill(site.operands[0].address, stored.byte, stored.bytes, site.stream);
  }
  Fill stored;
};

size_t staging_bytes(const Manifest& manifest) {
  size_t most = 0;
  for (const Entry& entry : manifest.entries) {
    Layout layout;
    for (const Port& port : entry.ports) layout.add(port.bytes);
    most = std::max(most, layout.end());
  }
  return most;
}

size_t largest_operand(const Manifest& manifest) {
  size_t most = std::max(manifest.arena, staging_bytes(manifest));
  for (const Block& block : manifest.blocks) most = std::max(most, block.bytes);
  return most;
}

// Makes `waiter` wait for the work that is in `stream` now.
void follow(void* waiter, void* stream) {
  void* made;
  DRIVER(cuEventCreate, &made, CU_EVENT_DISABLE_TIMING);
  const Event event(made);
  DRIVER(cuEventRecord, made, stream);
  DRIVER(cuStreamWaitEvent, waiter, made, 0);
}

}  // namespace

template <class Work> auto Program::naming_both_gpus(Work work) const {
  try {
    return work();
  } catch (const DriverError& error) {
    if (is_same_gpu_) throw;
    throw other_gpu(manifest.gpu, error.what());
  }
}

Program::Program(Manifest stored, void* context, Session& session)
    : manifest(std::move(stored)), context(context), is_same_gpu_(manifest.gpu == current_gpu()) {
  for (const Module& module : manifest.modules)
    naming_both_gpus([&] { functions_.emplace_back(module, manifest.gpu); });
  const Stream stream = new_stream();
  load_blocks(stream.get());

  Trial trial(largest_operand(manifest), session, stream.get());
  size_t larger = 0;
  for (const StoredCall& call : manifest.calls)
    larger = std::max(larger, calls_.emplace_back(load(call, trial))->larger_workspace);
  has_larger_workspace_ = larger;
  arena_ = own_.add(manifest.arena);
  larger_workspace_ = own_.add(larger);
  staging_ = own_.add(staging_bytes(manifest));
  DRIVER(cuStreamSynchronize, stream.get());
}

void Program::load_blocks(void* stream) {
  for (const Block& block : manifest.blocks) {
    const bool is_constant = block.role == Block::constant;
    places_.push_back(
        {shared_.add(is_constant || block.data ? block.bytes : 0), own_.add(is_constant ? 0 : block.bytes)});
  }
  constants_ = DeviceMemory(shared_.end());
  for (size_t at = 0; at < places_.size(); at++) {
    const Block& block = manifest.blocks[at];
    const DeviceAddress first = constants_.at(places_[at].shared);
    if (block.data)
      copy(first, address_of(block.data->data()), block.bytes, stream);
    else if (block.role == Block::constant)
      fill(first, 0, block.bytes, stream);
  }
}

std::unique_ptr<Call> Program::load(const StoredCall& stored, Trial& trial) {
  if (const auto* launch = std::get_if<Launch>(&stored))
    return naming_both_gpus([&] { return functions_[launch->module].call(*launch); });
  if (const auto* problem = std::get_if<CudnnProblem>(&stored))
    return load_call(*problem, is_same_gpu_ && cudnn().cudnnGetVersion() == manifest.cudnn, trial);
  if (const auto* problem = std::get_if<CublasLtProblem>(&stored)) {
    if (void* handle; !cublaslt_) {
      CUBLASLT(cublasLtCreate, &handle);
      cublaslt_.reset(handle);
    }
    const bool is_as_tuned = is_same_gpu_ && cublaslt().cublasLtGetVersion() == manifest.cublaslt;
    return load_call(*problem, is_as_tuned, trial, cublaslt_.get());
  }
  if (const auto* copy = std::get_if<Copy>(&stored)) return std::make_unique<CopyCall>(*copy);
  return std::make_unique<FillCall>(std::get<Fill>(stored));
}

int Program::replaced_engines() const {
  return int(std::ranges::count_if(calls_, [](const auto& call) { return call->is_replaced; }));
}

GraphExec Program::capture(const Entry& entry, const Bases& bases, Session& session) const {
  const std::lock_guard lock(capturing_);
  const Stream stream = new_stream();
  void *captured = nullptr, *instantiated;
  DRIVER(cuStreamBeginCapture_v2, stream.get(), CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    enqueue(entry, bases, stream.get(), session);
  } catch (...) {
    if (!driver().cuStreamEndCapture(stream.get(), &captured)) driver().cuGraphDestroy(captured);
    throw;
  }
  DRIVER(cuStreamEndCapture, stream.get(), &captured);
  const Graph graph(captured);
  DRIVER(cuGraphInstantiateWithFlags, &instantiated, captured, 0);
  GraphExec executable(instantiated);
  DRIVER(cuGraphUpload, instantiated, stream.get());  // Or its first launch would allocate.
  DRIVER(cuStreamSynchronize, stream.get());
  return executable;
}

// A branch's commands go to a stream of their own, which the first one waits for where the branch joins.
void Program::enqueue(const Entry& entry, const Bases& bases, void* stream, Session& session) const {
  std::span<const Branch> branches = entry.branches;
  if (has_larger_workspace_) branches = {};  // They would share it.
  std::multimap<size_t, Stream> sides;       // By where they join.
  void* current = stream;
  for (size_t at = 0; at <= entry.commands.size(); at++) {
    if (!branches.empty() && at == branches[0].stop) current = stream, branches = branches.subspan(1);
    for (auto [side, end] = sides.equal_range(at); side != end; ++side) follow(stream, side->second.get());
    if (at == entry.commands.size()) break;
    if (!branches.empty() && at == branches[0].start)
      follow(current = sides.emplace(branches[0].join, new_stream())->second.get(), stream);

    Call& call = *calls_[entry.commands[at].call];
    std::vector<Operand> operands;
    for (Pointer pointer : entry.commands[at].operands) operands.push_back(resolve(pointer, entry, bases));
    if (call.larger_workspace) operands.back() = {bases.own + larger_workspace_};
    naming_both_gpus([&] { call.enqueue({operands, current, session, bases.bad_index}); });
  }
}

Operand Program::resolve(Pointer pointer, const Entry& entry, const Bases& bases) const {
  const auto [base, offset] = pointer;
  if (base < 0) return {(base == ARENA ? bases.own + arena_ : 0) + offset};
  const bool is_read_only = !entry.writes.contains(base);
  if (size_t(base) < entry.ports.size()) return {bases.ports[base] + offset, is_read_only};
  const size_t block = base - entry.ports.size();
  const bool is_constant = manifest.blocks[block].role == Block::constant;
  return {(is_constant ? constants_.at(places_[block].shared) : bases.own + places_[block].own) + offset,
          is_read_only};
}

void Program::reset(DeviceAddress own, void* stream) const {
  for (size_t at = 0; at < places_.size(); at++) {
    const Block& block = manifest.blocks[at];
    if (block.role == Block::constant) continue;
    if (block.data)
      copy(own + places_[at].own, constants_.at(places_[at].shared), block.bytes, stream);
    else
      fill(own + places_[at].own, 0, block.bytes, stream);
  }
}

void Program::seed(DeviceAddress own, int64_t seed, void* stream) const {
  const int64_t words[] = {seed, 0};  // The driver has read pageable memory when a copy's call returns.
  for (size_t at = 0; at < places_.size(); at++)
    if (const Block& block = manifest.blocks[at]; block.role == Block::random)
      copy(own + places_[at].own + block.bytes - sizeof words, address_of(words), sizeof words, stream);
}

std::vector<DeviceAddress> Program::staging(const Entry& entry, DeviceAddress own) const {
  Layout layout;
  std::vector<DeviceAddress> addresses;
  for (const Port& port : entry.ports) addresses.push_back(own + staging_ + layout.add(port.bytes));
  return addresses;
}

std::shared_ptr<const Program> load_program(std::string_view file) {
  Manifest manifest = read_manifest(file);
  driver();
  // The libraries are mapped while the context is made. If one is missing, its first use says so.
  const auto mapping = std::async(std::launch::async, [a = manifest.cudnn, b = manifest.cublaslt] {
    if (b) cublaslt();
    if (a) cudnn();
  });
  void* const context = context_for(nullptr);
  const ContextScope scope(context);
  return std::make_shared<Program>(std::move(manifest), context, scope.session());
}

}  // namespace cobia::runtime
