#include "graph.h"

namespace cobia {
namespace {

constexpr int DATA_TYPES[] = {CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16};

struct Operation {
  int kind, settings, alpha, beta, tensors[3];
};

#define ATTRIBUTE(name) CUDNN_ATTR_OPERATION_CONVOLUTION_##name
constexpr Operation OPERATIONS[] = {
    // By the role of the result.
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     ATTRIBUTE(BWD_DATA_CONV_DESC),
     ATTRIBUTE(BWD_DATA_ALPHA),
     ATTRIBUTE(BWD_DATA_BETA),
     {ATTRIBUTE(BWD_DATA_DX), ATTRIBUTE(BWD_DATA_W), ATTRIBUTE(BWD_DATA_DY)}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     ATTRIBUTE(BWD_FILTER_CONV_DESC),
     ATTRIBUTE(BWD_FILTER_ALPHA),
     ATTRIBUTE(BWD_FILTER_BETA),
     {ATTRIBUTE(BWD_FILTER_X), ATTRIBUTE(BWD_FILTER_DW), ATTRIBUTE(BWD_FILTER_DY)}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     ATTRIBUTE(FORWARD_CONV_DESC),
     ATTRIBUTE(FORWARD_ALPHA),
     ATTRIBUTE(FORWARD_BETA),
     {ATTRIBUTE(FORWARD_X), ATTRIBUTE(FORWARD_W), ATTRIBUTE(FORWARD_Y)}},
};

// cuDNN takes two or three spatial dimensions, and has the better engines for two.
int unused_axes(const Convolution& conv) { return conv.geometry.axes[0] == Axis{}; }

Descriptor tensor(const Convolution& conv, Role role) {
  Shape shape = shape_of(conv.geometry, role);
  std::vector<int64_t> sizes(shape.begin(), shape.end());
  if (unused_axes(conv)) sizes.erase(sizes.begin() + 2);
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t dim = sizes.size() - 1; dim > 0; dim--) strides[dim - 1] = strides[dim] * sizes[dim];
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, TENSOR_IDS[role])
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, DATA_TYPES[conv.dtype])
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, conv.alignments[role])
      .finalize();
}

// The padding is always even: backward engines accept the uneven kind, and then get it wrong.
Descriptor settings(const Convolution& conv) {
  auto each = [&](Size Axis::* field) {
    std::vector<int64_t> values;
    for (int dim = unused_axes(conv); dim < 3; dim++) values.push_back(conv.geometry.axes[dim].*field);
    return values;
  };
  int compute = conv.dtype == COBIA_F64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, compute)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{3 - unused_axes(conv)})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, each(&Axis::stride))
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, each(&Axis::pad))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, each(&Axis::pad))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, each(&Axis::dilation))
      .finalize();
}

}  // namespace

Descriptor graph_of(const Convolution& conv, void* handle) {
  const Operation& names = OPERATIONS[conv.result];
  Descriptor operation(names.kind);
  operation.set(names.settings, settings(conv));
  if (conv.dtype == COBIA_F64)
    operation.set(names.alpha, CUDNN_TYPE_DOUBLE, 1.0).set(names.beta, CUDNN_TYPE_DOUBLE, 0.0);
  else
    operation.set(names.alpha, CUDNN_TYPE_FLOAT, 1.0f).set(names.beta, CUDNN_TYPE_FLOAT, 0.0f);
  for (Role role : {X, W, Y}) operation.set(names.tensors[role], tensor(conv, role));
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation.finalize());
  if (handle) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle);
  return graph.finalize();
}

}  // namespace cobia
