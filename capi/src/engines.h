// Which of cuDNN's engines runs a graph.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>

#include "descriptor.h"
#include "error.h"
#include "problem.h"

namespace cobia {

using Facts = std::set<std::string>;  // The terms of errata.def that hold for a problem.

// By errata.def. `float32_partials` may build the engine, and so is asked only where all else speaks against
// it.
bool is_refused(const Descriptor& config, const Facts& facts, const std::function<bool()>& float32_partials);

// That takes about a second.
bool compiles_at_run_time(const Descriptor& config);

// Offers each configuration, with its position in the heuristics' order, until one is taken.
bool search_heuristics(const Descriptor& graph, const std::function<bool(const Descriptor&, int)>& takes);

Descriptor plan_of(const Descriptor& config, void* handle);

void execute(void* handle, const Descriptor& plan, std::span<const int64_t> ids,
             std::span<const void* const> pointers, void* workspace);

// The result of `work`, or an empty one if cuDNN declines it. The caller then goes on to the next choice.
template <class Work> auto unless_declined(Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const CudnnError&) {
    return {};
  }
}

struct Engine {
  Descriptor plan;
  Size workspace;
  int index;     // cuDNN's name for it.
  int position;  // In the heuristics' order.
};

// The first engine after the position `after` that is exact enough and that builds.
std::optional<Engine> find_engine(const Convolution& conv, void* handle, int after = -1);

}  // namespace cobia
