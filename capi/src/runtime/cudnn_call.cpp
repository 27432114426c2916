// A graph of cuDNN's, rebuilt from its records, with the stored engine or else the heuristics' first.
#include <cstring>

#include "call.h"
#include "engines.h"

namespace cobia::runtime {
namespace {

constexpr size_t MOST_ENGINE_WORKSPACE = 1 << 30;  // At most, or else as much as was planned.

Descriptor rebuild(const CudnnProblem& problem, void* handle) {
  std::vector<Descriptor> built;
  const auto pick = [&](const std::vector<size_t>& positions) {
    std::vector<Descriptor> picked;
    for (size_t position : positions) picked.push_back(built[position]);
    return picked;
  };
  for (const auto& [kind, settings] : problem.descriptors) {
    Descriptor descriptor(kind);
    for (const auto& [attribute, type, length, values, descriptors] : settings) {
      if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        descriptor.set(attribute, pick(descriptors));
        continue;
      }
      std::vector<int64_t> padded(2 * values.size());  // No element is wider than 16 bytes.
      std::memcpy(padded.data(), values.data(), values.size());
      descriptor.set_array(attribute, type, length, padded.data());
    }
    built.push_back(descriptor.finalize());
  }
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, pick(problem.operations))
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize();
}

Descriptor stored_config(const CudnnProblem& problem, const Descriptor& graph) {
  Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR), config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  engine.set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, problem.engine)
      .finalize();
  std::vector<Descriptor> knobs;
  for (const auto& [type, value] : problem.knobs)
    knobs.emplace_back(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
        .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, type)
        .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, value)
        .finalize();
  config.set(CUDNN_ATTR_ENGINECFG_ENGINE, engine);
  if (!knobs.empty()) config.set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  return config.finalize();
}

// With the kernels that were compiled for it, which would take a second to compile again.
Descriptor stored_plan(std::string_view representation, void* handle) {
  const std::string json(representation);
  return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      .set_array(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, json.size() + 1,
                 json.c_str())
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize();
}

class CudnnCall : public Call {
 public:
  CudnnCall(const CudnnProblem& problem, Descriptor plan) : problem_(problem), plan_(std::move(plan)) {
    if (workspace() > problem.workspace) larger_workspace = workspace();
  }

  size_t workspace() const { return plan_.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE); }

  void enqueue(const Site& site) override {
    std::vector<int64_t> ids;
    std::vector<const void*> pointers;
    std::vector<std::array<int64_t, 2>> scalars(problem_.scalars.size());
    for (const auto& [id, value] : problem_.scalars) {
      pointers.push_back(std::memcpy(scalars[ids.size()].data(), value.data(), value.size()));
      ids.push_back(id);
    }
    for (size_t at = 0; at < problem_.operands.size(); at++)
      if (const auto& id = problem_.operands[at]) {
        pointers.push_back(pointer_to(site.operands[at].address));
        ids.push_back(*id);
      }
    execute(site.session.handle_on(site.stream), plan_, ids, pointers,
            pointer_to(site.operands.back().address));
  }

 private:
  const CudnnProblem& problem_;
  Descriptor plan_;
};

}  // namespace

std::unique_ptr<Call> load_call(const CudnnProblem& problem, bool is_as_tuned, Trial& trial) {
  void* const handle = trial.session.handle_on(trial.stream);
  std::unique_ptr<CudnnCall> call;
  if (is_as_tuned) {
    call = unless_declined([&] {
      return std::make_unique<CudnnCall>(
          problem, problem.plan ? stored_plan(*problem.plan, handle)
                                : plan_of(stored_config(problem, rebuild(problem, handle)), handle));
    });
    if (call) return call;
  }

  const Descriptor graph = rebuild(problem, handle);
  const auto works = [&](const Descriptor& config) {
    if (is_refused(config, problem.facts, [] { return false; })) return false;
    call = std::make_unique<CudnnCall>(problem, plan_of(config, handle));
    if (call->larger_workspace > MOST_ENGINE_WORKSPACE) return false;
    trial.run(*call, problem.operands.size(), call->workspace());
    return true;
  };
  // In another version its number may be another engine's, so the stored one is judged like the rest.
  if (unless_declined([&] { return works(stored_config(problem, graph)); })) return call;
  for (bool compiles : {false, true})
    if (search_heuristics(graph, [&](const Descriptor& config, int) {
          return compiles_at_run_time(config) == compiles && works(config);
        })) {
      call->is_replaced = true;
      return call;
    }
  throw std::runtime_error("this version of cuDNN has no engine for one of the program's calls");
}

}  // namespace cobia::runtime
