// A convolution in cuDNN's terms.
#pragma once

#include "descriptor.h"
#include "problem.h"

namespace cobia {

constexpr int64_t TENSOR_IDS[] = {1, 2, 3};  // By role.

// With no handle, cuDNN checks the graph and needs no GPU.
Descriptor graph_of(const Convolution& conv, void* handle);

}  // namespace cobia
