#include "engines.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "error.h"
#include "graph.h"

namespace cobia {
namespace {

// cuDNN takes 0.1 ms to hand over each engine, and one of the first few usually does.
constexpr size_t FIRST_FEW = 8;
constexpr int MAX_NOTES = 32;
constexpr int MAX_KNOBS = 44;  // As many as there are kinds. With less room cuDNN does not answer.

bool has_note(const Descriptor& engine, int attribute, int type, int note) {
  int notes[MAX_NOTES];
  int* end = notes + engine.get_array(attribute, type, MAX_NOTES, notes);
  return std::find(notes, end, note) != end;
}

int64_t value_of(const std::vector<Descriptor>& knobs, int type) {
  for (const Descriptor& knob : knobs)
    if (knob.get<int>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE) == type)
      return knob.get(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  return 0;
}

// COBIA_EXCLUDE is a list of names with commas between them, as in "cuDNN eng58, cuDNN eng63".
bool is_excluded(int64_t index) {
  const char* list = std::getenv("COBIA_EXCLUDE");
  std::istringstream names(list ? list : "");
  for (std::string name, library, engine; std::getline(names, name, ','); library = engine = "") {
    std::istringstream(name) >> library >> engine;
    if (library == "cuDNN" && (engine.empty() || engine == text("eng", index))) return true;
  }
  return false;
}

Descriptor engine_in(const Descriptor& config) {
  return config.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
}

#define NOTE(name) \
  has_note(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_##name)
#define BEHAVIOR(name) \
  has_note(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, CUDNN_BEHAVIOR_NOTE_##name)
#define KNOB(name) value_of(knobs, CUDNN_KNOB_TYPE_##name)
#define ENGINE(number) (engine.get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == number)
#define FACT(name) name = facts.contains(#name)
#define IMPLIES(condition, fact) fact |= condition;
#define REFUSE(condition, reason) \
  if (condition) return true;

Facts facts_of(const Convolution& conv) {
  const auto& [depth, height, width] = conv.geometry.axes;
  const std::pair<const char*, bool> terms[] = {
      {"low_precision", item_size(conv.dtype) == 2},
      {"float32", conv.dtype == COBIA_F32},
      {"tf32", conv.dtype == COBIA_F32 && conv.tf32},
      {"convolution", true},
      {"forward", conv.result == Y},
      {"filter_gradient", conv.result == W},
      {"bare_gradient", conv.result != Y},
      {"conv3d", depth.image * depth.kernel > 1 && depth.kernel * height.kernel * width.kernel > 1}};
  Facts facts;
  for (const auto& [name, holds] : terms)
    if (holds) facts.insert(name);
  return facts;
}

// Room for copies of the operands. FFT engines can ask for a hundred times that.
Size workspace_limit(const Convolution& conv) {
  return (Size{1} << 30) + 4 * (conv.bytes(X) + conv.bytes(W) + conv.bytes(Y));
}

std::optional<Engine> build(const Convolution& conv, void* handle, const Descriptor& config, int position) {
  if (compiles_at_run_time(config)) return {};
  std::optional<Descriptor> plan;
  const auto workspace = [&]() -> Size {
    if (!plan) plan = plan_of(config, handle);
    return plan->get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
  };
  const auto float32_partials = [&] {  // Beside channels-last copies of x and y.
    const Geometry& g = conv.geometry;
    bool copies_are_padded = g.groups > 1 || g.channels % 8 || g.filters % 8;  // By how much is unknown.
    return !copies_are_padded && workspace() >= conv.bytes(X) + conv.bytes(Y) + 2 * conv.bytes(W);
  };
  if (is_refused(config, facts_of(conv), float32_partials) || workspace() > workspace_limit(conv)) return {};
  return Engine{*plan, workspace(), int(engine_in(config).get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)), position};
}

// The first engines of one mode of the heuristics.
std::vector<Descriptor> ranked(const Descriptor& graph, int mode, size_t limit) {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
      .finalize();
  size_t total =
      heuristics.get_array(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  return heuristics.parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                          std::min(total, limit));
}

}  // namespace

bool is_refused(const Descriptor& config, const Facts& facts, const std::function<bool()>& float32_partials) {
  const Descriptor engine = engine_in(config);
  REFUSE(is_excluded(engine.get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)), "it is excluded")

  const int cudnn = int(cobia::cudnn().cudnnGetVersion()), cublas = 0, sm = compute_capability();
  const bool FACT(low_precision), FACT(float32), FACT(tf32), FACT(sum_in_16_bits), FACT(deterministic);
  const bool FACT(convolution), FACT(forward), FACT(filter_gradient), FACT(bare_gradient), FACT(conv3d);
  const bool FACT(attention_gradient);
  const auto knobs =
      config.parts(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, MAX_KNOBS);
  bool transform = false, split_k = false, nondeterministic = false, calls_cublas = false;
#include "errata.def"
  return false;
}

bool compiles_at_run_time(const Descriptor& config) {
  const Descriptor engine = engine_in(config);
  return BEHAVIOR(RUNTIME_COMPILATION);
}

bool search_heuristics(const Descriptor& graph, const std::function<bool(const Descriptor&, int)>& takes) {
  int position = 0;
  for (int mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    size_t seen = 0;
    for (size_t limit : {FIRST_FEW, SIZE_MAX}) {
      auto configs = unless_declined([&] { return ranked(graph, mode, limit); });
      for (; seen < configs.size(); seen++, position++)
        if (unless_declined([&] { return takes(configs[seen], position); })) return true;
    }
  }
  return false;
}

Descriptor plan_of(const Descriptor& config, void* handle) {
  return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize();
}

void execute(void* handle, const Descriptor& plan, std::span<const int64_t> ids,
             std::span<const void* const> pointers, void* workspace) {
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set_array(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids.size(), ids.data())
      .set_array(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.size(), pointers.data())
      .set_array(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace)
      .finalize();
  CUDNN(cudnnBackendExecute, handle, plan.pointer(), pack.pointer());
}

std::optional<Engine> find_engine(const Convolution& conv, void* handle, int after) {
  std::optional<Engine> found;
  if (auto graph = unless_declined([&] { return std::optional(graph_of(conv, handle)); }))
    search_heuristics(*graph, [&](const Descriptor& config, int position) {
      return position > after && (found = build(conv, handle, config, position));
    });
  return found;
}

}  // namespace cobia
