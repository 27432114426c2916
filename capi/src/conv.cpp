#include "conv.h"

#include <string_view>

#include "error.h"
#include "graph.h"

namespace cobia {
namespace {

// With output_pad >= stride, a transposed convolution's x has room for more windows than its y has outputs.
// cuDNN wants the two to mirror each other, so it gets a y that is extended with zeros, in the workspace.
Convolution mirror(Convolution conv) {
  for (Axis& axis : conv.geometry.axes) {
    if (axis.output != axis.windows()) conv.alignments[Y] = MAX_ALIGN;
    axis.output = axis.windows();
  }
  return conv;
}

// Copies a y to a y of another size: it crops, or appends zeros.
void reframe(Session& session, const Convolution& from, const void* source, const Convolution& to,
             const void* target, void* stream) {
  Arguments arguments{.geometry = to.geometry,
                      .x = source,
                      .result = const_cast<void*>(target),
                      .count = count_of(to.geometry, Y)};
  for (int dim = 0; dim < 3; dim++) arguments.geometry.axes[dim].image = from.geometry.axes[dim].output;
  session.launch(Kernel::reframe, to.dtype, arguments, stream);
}

}  // namespace

ConvPlan::ConvPlan(const Convolution& conv, void* handle)
    : conv_(conv), mirrored_(mirror(conv)), engine_(find_engine(mirrored_, handle)) {}

void ConvPlan::run(Session& session, const ConvCall& call) {
  if (has_run_) return engine_ ? run_engine(session, *engine_, call) : run_kernel(session, call);

  // An engine that builds can still fail to run. Its successor is kept only if it works, since the fault may
  // be the caller's.
  void* handle = session.handle_on(call.stream);
  std::optional<Engine> engine = engine_;
  while (engine) {
    try {
      run_engine(session, *engine, call);
      break;
    } catch (const CudnnError&) {
      engine = find_engine(mirrored_, handle, engine->position);
    }
  }
  if (!engine) run_kernel(session, call);
  engine_ = engine;
  has_run_ = true;
}

Size ConvPlan::extension_bytes() const {
  if (mirrored_.geometry == conv_.geometry) return 0;
  return (mirrored_.bytes(Y) + Workspace::ALIGN - 1) / Workspace::ALIGN * Workspace::ALIGN;
}

void ConvPlan::run_engine(Session& session, const Engine& engine, const ConvCall& call) const {
  Size extension = extension_bytes();
  Workspace workspace(session, extension + engine.workspace, call.workspace, call.workspace_bytes,
                      call.stream);
  Operands operands = call.operands;
  if (extension) operands[Y] = workspace.data();
  if (extension && conv_.result != Y)
    reframe(session, conv_, call.operands[Y], mirrored_, operands[Y], call.stream);
  execute(session.handle_on(call.stream), engine.plan, TENSOR_IDS, operands, workspace.data() + extension);
  if (extension && conv_.result == Y)
    reframe(session, mirrored_, operands[Y], conv_, call.operands[Y], call.stream);
}

void ConvPlan::run_kernel(Session& session, const ConvCall& call) const {
  constexpr Kernel KERNELS[] = {Kernel::conv_x, Kernel::conv_w, Kernel::conv_y};
  Arguments arguments{.geometry = conv_.geometry,
                      .x = call.operands[X],
                      .w = call.operands[W],
                      .y = call.operands[Y],
                      .result = const_cast<void*>(call.operands[conv_.result]),
                      .count = count_of(conv_.geometry, conv_.result)};
  session.launch(KERNELS[conv_.result], conv_.dtype, arguments, call.stream);
}

size_t PlanCache::Hash::operator()(const Convolution& conv) const {
  static_assert(std::has_unique_object_representations_v<Geometry>);
  std::string_view bytes(reinterpret_cast<const char*>(&conv.geometry), sizeof conv.geometry);
  return std::hash<std::string_view>()(bytes) + 3 * conv.dtype + conv.result;
}

void PlanCache::run(Session& session, const Convolution& conv, const ConvCall& call) {
  if (auto found = places_.find(conv); found != places_.end()) {
    plans_.splice(plans_.begin(), plans_, found->second);
  } else {
    plans_.emplace_front(conv, session.handle_on(call.stream));
    places_.emplace(conv, plans_.begin());
  }
  if (plans_.size() > CAPACITY) {
    places_.erase(plans_.back().convolution());
    plans_.pop_back();
  }
  plans_.front().run(session, call);
}

}  // namespace cobia
