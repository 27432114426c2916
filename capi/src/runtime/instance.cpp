#include "instance.h"

#include <cstring>

namespace cobia::runtime {
namespace {

constexpr size_t BAD_INDEX_BYTES = 2 * sizeof(int64_t);
constexpr unsigned DEVICE_MAP = 2;               // CU_MEMHOSTALLOC_DEVICEMAP
constexpr DeviceAddress OPERAND_ALIGNMENT = 16;  // That the plans rely on.

}  // namespace

Instance::Instance(std::shared_ptr<const Program> shared, Session& session)
    : program(std::move(shared)), memory_(program->instance_bytes()) {
  void* pinned;
  DRIVER(cuMemHostAlloc, &pinned, BAD_INDEX_BYTES, DEVICE_MAP);
  bad_index_.reset(std::memset(pinned, 0, BAD_INDEX_BYTES));
  DRIVER(cuMemHostGetDevicePointer_v2, &bad_index_on_device_, pinned, 0);
  for (const Entry& entry : program->manifest.entries) {
    Captured& staged = graphs_.emplace_back().staged;
    staged.ports = program->staging(entry, memory_.at(0));
    staged.graph = program->capture(entry, {staged.ports, memory_.at(0), bad_index_on_device_}, session);
  }
  const Stream stream = new_stream();
  reset(stream.get());
  synchronize(stream.get());
}

DeviceAddress Instance::given(const Arguments& arguments, size_t port) const {
  const size_t inputs = program->manifest.entries[arguments.entry].inputs;
  if (port < inputs) return address_of(arguments.inputs[port]);
  return arguments.outputs ? address_of(arguments.outputs[port - inputs]) : 0;
}

const Instance::Captured* Instance::binding_for(const Arguments& arguments) const {
  for (const Captured& binding : graphs_[arguments.entry].bound) {
    size_t port = 0;
    while (port < binding.ports.size() && binding.ports[port] == given(arguments, port)) port++;
    if (port == binding.ports.size()) return &binding;
  }
  return nullptr;
}

void Instance::run(const Arguments& arguments, void* stream) {
  report_bad_index();
  if (const Captured* binding = binding_for(arguments))
    return DRIVER(cuGraphLaunch, binding->graph.get(), stream);

  const Entry& entry = program->manifest.entries[arguments.entry];
  const Captured& staged = graphs_[arguments.entry].staged;
  for (size_t port = 0; port < entry.inputs; port++)
    copy(staged.ports[port], given(arguments, port), entry.ports[port].bytes, stream);
  DRIVER(cuGraphLaunch, staged.graph.get(), stream);
  for (size_t port = 0; port < entry.ports.size(); port++)
    if (const DeviceAddress target = given(arguments, port); target && entry.writes.contains(port))
      copy(target, staged.ports[port], entry.ports[port].bytes, stream);
}

void Instance::bind(const Arguments& arguments, Session& session) {
  if (binding_for(arguments)) return;
  const Entry& entry = program->manifest.entries[arguments.entry];
  Graphs& graphs = graphs_[arguments.entry];
  std::vector<DeviceAddress> pointers, used = graphs.staged.ports;
  for (size_t port = 0; port < used.size(); port++) {
    const auto& [name, dtype, shape, bytes] = entry.ports[port];
    const DeviceAddress start = pointers.emplace_back(given(arguments, port));
    if (!start || !bytes) continue;
    DeviceAddress on_device = 0;
    driver().cuPointerGetAttribute(&on_device, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, start);
    require(on_device == start, name, " is not in memory that this GPU can address");
    require(start % OPERAND_ALIGNMENT == 0, name, " is not aligned to ", OPERAND_ALIGNMENT, " bytes");
    for (size_t other = 0; other < port; other++) {
      const size_t others = entry.ports[other].bytes;
      const bool overlaps = others && start < used[other] + others && used[other] < start + bytes;
      require(!overlaps || !(entry.writes.contains(port) || entry.writes.contains(other)), name, " overlaps ",
              entry.ports[other].name, ", and one of them is written");
    }
    used[port] = start;
  }
  graphs.bound.push_back(
      {pointers, program->capture(entry, {used, memory_.at(0), bad_index_on_device_}, session)});
}

void Instance::synchronize(void* stream) {
  DRIVER(cuStreamSynchronize, stream);
  report_bad_index();
}

void Instance::report_bad_index() {
  volatile int64_t* const words = static_cast<int64_t*>(bad_index_.get());
  const int64_t size = words[0], index = words[1];
  if (!size) return;
  words[0] = 0;
  throw InvalidProblem(text("index ", index, " is out of range for a dimension of size ", size,
                            ". An earlier run was given it, and skipped it"));
}

}  // namespace cobia::runtime
