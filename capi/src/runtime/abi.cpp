// The exported functions for programs. Each checks its arguments before it touches CUDA.
#include "guarded.h"
#include "instance.h"

using namespace cobia;
using namespace cobia::runtime;

struct cobia_program {
  explicit cobia_program(std::shared_ptr<const Program> loaded) : program(std::move(loaded)) {
    for (const Entry& entry : program->manifest.entries) {
      std::vector<cobia_tensor_info>& described = tensors.emplace_back();
      for (const auto& [name, dtype, shape, bytes] : entry.ports)
        described.push_back({name.c_str(), dtype, int32_t(shape.size()), shape.data(), bytes,
                             entry.writes.contains(described.size())});
      entries.push_back({entry.name.c_str(), int32_t(entry.inputs), int32_t(described.size() - entry.inputs),
                         described.data(), described.data() + entry.inputs});
    }
  }

  const std::shared_ptr<const Program> program;
  std::deque<std::vector<cobia_tensor_info>> tensors;
  std::vector<cobia_entry_info> entries;
};

struct cobia_instance : Instance {
  using Instance::Instance;
};

namespace {

size_t checked_entry(const cobia_instance& instance, int32_t entry) {
  const size_t count = instance.program->manifest.entries.size();
  require(size_t(entry) < count, "there is no entry ", entry, "; the program has ", count);
  return entry;
}

runtime::Arguments checked(const cobia_instance& instance, int32_t index, const void* const* inputs,
                           void* const* outputs) {
  const Entry& entry = instance.program->manifest.entries[checked_entry(instance, index)];
  require(inputs || !entry.inputs, "inputs is null");
  for (size_t port = 0; port < entry.inputs; port++)
    require(inputs[port] || !entry.ports[port].bytes, "the input ", entry.ports[port].name, " is null");
  return {size_t(index), inputs, outputs};
}

template <class Work> int32_t on_instance(const char* function, cobia_instance* instance, Work work) {
  return guarded(function, [&] {
    require(instance, "instance is null");
    const ContextScope scope(instance->program->context);
    work(scope);
  });
}

template <class Handle> void destroy(const char* function, Handle* handle) {
  if (!handle) return;
  guarded(function, [&] {
    const ContextScope scope(handle->program->context);
    delete handle;
  });
}

}  // namespace

const char* cobia_dtype_name(int32_t dtype) { return dtype_name(dtype); }
size_t cobia_dtype_size(int32_t dtype) { return dtype_size(dtype); }

int32_t cobia_program_load(const char* path, cobia_program** program) {
  return guarded(__func__, [&] {
    require(program, "program is null");
    *program = nullptr;
    require(path, "path is null");
    try {
      *program = new cobia_program(load_program(MappedFile(path).bytes()));
    } catch (const InvalidFile& error) {
      throw InvalidFile(text(path, ": ", error.what()));
    }
  });
}

int32_t cobia_program_load_memory(const void* data, size_t bytes, cobia_program** program) {
  return guarded(__func__, [&] {
    require(program, "program is null");
    *program = nullptr;
    require(data, "data is null");
    *program = new cobia_program(load_program({static_cast<const char*>(data), bytes}));
  });
}

void cobia_program_destroy(cobia_program* program) { destroy(__func__, program); }

int32_t cobia_program_entry_count(const cobia_program* program) {
  return program ? program->entries.size() : 0;
}

const cobia_entry_info* cobia_program_entry(const cobia_program* program, int32_t entry) {
  return 0 <= entry && entry < cobia_program_entry_count(program) ? &program->entries[entry] : nullptr;
}

int32_t cobia_program_find_entry(const cobia_program* program, const char* name) {
  for (int32_t entry = 0; name && entry < cobia_program_entry_count(program); entry++)
    if (program->program->manifest.entries[entry].name == name) return entry;
  return -1;
}

const char* cobia_program_metadata(const cobia_program* program, const char* key) {
  if (!program || !key) return nullptr;
  for (const auto& [name, value] : program->program->manifest.metadata)
    if (name == key) return value.c_str();
  return nullptr;
}

size_t cobia_program_shared_bytes(const cobia_program* program) {
  return program ? program->program->shared_bytes() : 0;
}

size_t cobia_program_instance_bytes(const cobia_program* program) {
  return program ? program->program->instance_bytes() : 0;
}

int32_t cobia_program_replaced_engines(const cobia_program* program) {
  return program ? program->program->replaced_engines() : 0;
}

int32_t cobia_instance_create(const cobia_program* program, cobia_instance** instance) {
  return guarded(__func__, [&] {
    require(instance, "instance is null");
    *instance = nullptr;
    require(program, "program is null");
    const ContextScope scope(program->program->context);
    *instance = new cobia_instance(program->program, scope.session());
  });
}

int32_t cobia_instance_run(cobia_instance* instance, int32_t entry, const void* const* inputs,
                           void* const* outputs, void* stream) {
  return on_instance(__func__, instance,
                     [&](auto&) { instance->run(checked(*instance, entry, inputs, outputs), stream); });
}

int32_t cobia_instance_bind(cobia_instance* instance, int32_t entry, const void* const* inputs,
                            void* const* outputs) {
  return on_instance(__func__, instance, [&](const ContextScope& scope) {
    instance->bind(checked(*instance, entry, inputs, outputs), scope.session());
  });
}

int32_t cobia_instance_unbind(cobia_instance* instance, int32_t entry) {
  return on_instance(__func__, instance, [&](auto&) { instance->unbind(checked_entry(*instance, entry)); });
}

int32_t cobia_instance_synchronize(cobia_instance* instance, void* stream) {
  return on_instance(__func__, instance, [&](auto&) { instance->synchronize(stream); });
}

int32_t cobia_instance_reset(cobia_instance* instance, void* stream) {
  return on_instance(__func__, instance, [&](auto&) { instance->reset(stream); });
}

int32_t cobia_instance_seed(cobia_instance* instance, uint64_t seed, void* stream) {
  return on_instance(__func__, instance, [&](auto&) { instance->seed(int64_t(seed), stream); });
}

void cobia_instance_destroy(cobia_instance* instance) { destroy(__func__, instance); }
