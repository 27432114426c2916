// A libcudnn that convolves on the CPU, knowing only what its descriptors say. Its heuristics rank first an
// engine with each fault that the real ones have, so that a wrong choice gives wrong numbers.
#include <cudnn.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdio>
#include <cstring>
#include <map>
#include <vector>

#include "stand_in.h"

using Values = std::vector<int64_t>;

struct cudnnContext {
  CUcontext context;
  cudaStream_t stream = nullptr;
  std::atomic<int> users = 0;
};

extern "C" {
std::atomic<int> handles, live_plans, built_plans;  // For the tests to read.
}

namespace {

struct Descriptor {
  cudnnBackendDescriptorType_t kind;
  std::map<int, Values> attributes;

  int64_t operator[](int name) const { return attributes.at(name).at(0); }
  const Descriptor& part(int name) const { return *reinterpret_cast<Descriptor*>((*this)[name]); }
};

struct Tensor {
  int64_t id, type, alignment;
  Values sizes, strides;
  char* data = nullptr;

  Tensor(const Descriptor& d)
      : id(d[CUDNN_ATTR_TENSOR_UNIQUE_ID]),
        type(d[CUDNN_ATTR_TENSOR_DATA_TYPE]),
        alignment(d[CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT]),
        sizes(d.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(d.attributes.at(CUDNN_ATTR_TENSOR_STRIDES)) {}

  int64_t item() const { return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2; }
  int64_t count() const { return sizes[0] * strides[0]; }
  int64_t bytes() const { return count() * item(); }
  double load(int64_t at) const {
    if (type == CUDNN_DATA_DOUBLE) return ((double*)data)[at];
    if (type == CUDNN_DATA_FLOAT) return ((float*)data)[at];
    if (type == CUDNN_DATA_HALF) return ((Half*)data)[at];
    return std::bit_cast<float>(uint32_t(((uint16_t*)data)[at]) << 16);
  }
  void store(int64_t at, double value) const {
    if (type == CUDNN_DATA_DOUBLE) ((double*)data)[at] = value;
    if (type == CUDNN_DATA_FLOAT) ((float*)data)[at] = value;
    if (type == CUDNN_DATA_HALF) ((Half*)data)[at] = Half(value);
    if (type == CUDNN_DATA_BFLOAT16)
      ((uint16_t*)data)[at] = (std::bit_cast<uint32_t>(float(value)) + 0x8000) >> 16;
  }
};

enum { X, W, Y };

struct Problem {
  int result;
  std::vector<Tensor> tensors;
  Values stride, before, after, dilation;
  double alpha, beta;

  Problem(const Descriptor& graph) {
    const Descriptor& op = graph.part(CUDNN_ATTR_OPERATIONGRAPH_OPS);
#define READ(role, KIND, PREFIX, x, w, y)                                                        \
  if (op.kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_##KIND##_DESCRIPTOR)                        \
  read(op, role, {PREFIX##_##x, PREFIX##_##w, PREFIX##_##y}, PREFIX##_CONV_DESC, PREFIX##_ALPHA, \
       PREFIX##_BETA)
    READ(Y, FORWARD, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD, X, W, Y);
    READ(X, BACKWARD_DATA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA, DX, W, DY);
    READ(W, BACKWARD_FILTER, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER, X, DW, DY);
  }

  void read(const Descriptor& op, int role, Values names, int conv, int alpha_name, int beta_name) {
    result = role;
    for (int name : names) tensors.emplace_back(op.part(name));
    auto& settings = op.part(conv).attributes;
    stride = settings.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    before = settings.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    after = settings.at(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
    dilation = settings.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    auto factor = [&](int name) {
      return tensors[X].item() == 8 ? std::bit_cast<double>(op[name]) : std::bit_cast<float>(int(op[name]));
    };
    alpha = factor(alpha_name), beta = factor(beta_name);
  }

  bool mirrors() const {
    for (size_t dim = 0; dim < stride.size(); dim++) {
      int64_t span = dilation[dim] * (tensors[W].sizes[dim + 2] - 1) + 1;
      int64_t padded = before[dim] + tensors[X].sizes[dim + 2] + after[dim];
      if ((padded - span) / stride[dim] + 1 != tensors[Y].sizes[dim + 2]) return false;
    }
    return stride.size() >= 2 && stride.size() + 2 == tensors[X].sizes.size() && before == after;
  }

  // Adds to `sums` the products of all taps and outputs, from the spatial dimension `dim` on.
  void accumulate(double* sums, size_t dim, int64_t x, int64_t w, int64_t y) const {
    if (dim == stride.size()) {
      int64_t at[] = {x, w, y};
      int first = (result + 1) % 3, second = (result + 2) % 3;
      sums[at[result]] += tensors[first].load(at[first]) * tensors[second].load(at[second]);
      return;
    }
    for (int64_t output = 0; output < tensors[Y].sizes[dim + 2]; output++)
      for (int64_t tap = 0; tap < tensors[W].sizes[dim + 2]; tap++) {
        int64_t pixel = output * stride[dim] + tap * dilation[dim] - before[dim];
        if (0 <= pixel && pixel < tensors[X].sizes[dim + 2])
          accumulate(sums, dim + 1, x + pixel * tensors[X].strides[dim + 2],
                     w + tap * tensors[W].strides[dim + 2], y + output * tensors[Y].strides[dim + 2]);
      }
  }

  void run(double* sums, double error) const {
    const Tensor &x = tensors[X], &w = tensors[W], &y = tensors[Y], &out = tensors[result];
    std::fill_n(sums, out.count(), 0);
    int64_t width = y.sizes[1] / (x.sizes[1] / w.sizes[1]);
    for (int64_t n = 0; n < x.sizes[0]; n++)
      for (int64_t k = 0; k < w.sizes[0]; k++)
        for (int64_t c = 0; c < w.sizes[1]; c++)
          accumulate(sums, 0, n * x.strides[0] + (k / width * w.sizes[1] + c) * x.strides[1],
                     k * w.strides[0] + c * w.strides[1], n * y.strides[0] + k * y.strides[1]);
    for (int64_t at = 0; at < out.count(); at++)
      out.store(at, alpha * sums[at] * (1 + error) + (beta ? beta * out.load(at) : 0));
  }
};

constexpr int UNBUILDABLE = 7, UNRUNNABLE = 8, TENSOR_CORES = 9, SPLIT_IN_FLOAT = 10;

struct Engine {
  int index;
  double error;  // Relative.
  int note = -1, behavior = -1, splits = 1;
  int64_t workspace = 0;  // If 0, room for the sums.
};

std::vector<Engine> engines_for(const Problem& p, int64_t mode) {
  const Tensor &x = p.tensors[X], &w = p.tensors[W], &y = p.tensors[Y];
  int64_t alignment = std::min(x.alignment, std::min(w.alignment, y.alignment));
  if (mode == CUDNN_HEUR_MODE_FALLBACK) return std::vector<Engine>(alignment >= 4, {0, 0});
  if (mode != CUDNN_HEUR_MODE_A || alignment < 16) return {};
  std::vector<Engine> engines = {{2, 1, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS},
                                 {3, 1, -1, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION},
                                 {4, 1, -1, -1, 1, int64_t{1} << 40},
                                 {UNBUILDABLE, 1},
                                 {UNRUNNABLE, 1}};
  if (x.item() == 2) engines.push_back({5, 1, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION});
  if (x.item() == 2 || p.result == W) engines.push_back({6, 1, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6});
  if (p.result == W) engines.push_back({17, 1});
  if (p.result == W && x.item() == 2) {
    int64_t copies = x.bytes() + y.bytes();
    engines.push_back({11, 1, -1, -1, 4, copies + w.bytes()});
    engines.push_back({SPLIT_IN_FLOAT, 0, -1, -1, 4, copies + 8 * w.bytes()});
  }
  engines.push_back({TENSOR_CORES, x.item() == 4 ? 0x1p-12 : 0, CUDNN_NUMERICAL_NOTE_TENSOR_CORE});
  engines.push_back({1, 0});
  return engines;
}

// An engine's configuration, and what is copied from it, holds its heuristics and its place in their list.
constexpr int HEURISTICS = -1, PLACE = -2;

Problem problem_of(const Descriptor& heuristics) {
  return heuristics.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
}

Engine engine_of(const Descriptor& config) {
  const Descriptor& heuristics = config.part(HEURISTICS);
  Problem problem = problem_of(heuristics);
  Engine engine = engines_for(problem, heuristics[CUDNN_ATTR_ENGINEHEUR_MODE]).at(config[PLACE]);
  if (!engine.workspace) engine.workspace = 8 * problem.tensors[problem.result].count();
  return engine;
}

size_t size_of(cudnnBackendAttributeType_t type) {
  return type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ||
                 type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR
             ? 8
             : 4;
}

// Makes a configuration of an engine by its index look like one from the heuristics, if they have it.
cudnnStatus_t find_by_index(Descriptor& config) {
  auto& engine = const_cast<Descriptor&>(config.part(CUDNN_ATTR_ENGINECFG_ENGINE));
  engine.attributes[CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH] = {engine[CUDNN_ATTR_ENGINE_OPERATION_GRAPH]};
  engine.attributes[CUDNN_ATTR_ENGINEHEUR_MODE] = {CUDNN_HEUR_MODE_A};
  const auto known = engines_for(problem_of(engine), CUDNN_HEUR_MODE_A);
  const auto found = std::ranges::find(known, engine[CUDNN_ATTR_ENGINE_GLOBAL_INDEX], &Engine::index);
  config.attributes = {{HEURISTICS, {int64_t(&engine)}}, {PLACE, {found - known.begin()}}};
  return found == known.end() ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

}  // namespace

size_t cudnnGetVersion() { return CUDNN_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "CUDNN_STATUS_NOT_SUPPORTED"; }
void cudnnGetLastErrorString(char* text, size_t size) { std::snprintf(text, size, "the stand-in declines"); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  insist(!is_capture_at_risk(), "a handle was made during a capture");
  *handle = new cudnnContext;
  cuCtxGetCurrent(&(*handle)->context);
  return handles++, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t* made) {
  *made = new Descriptor{kind, {}};
  live_plans += kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  live_plans -= static_cast<Descriptor*>(descriptor)->kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  return delete static_cast<Descriptor*>(descriptor), CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* array) {
  Values& values = static_cast<Descriptor*>(descriptor)->attributes[name] = Values(count);
  for (int at = 0; at < count; at++)
    std::memcpy(&values[at], (char*)array + at * size_of(type), size_of(type));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  Descriptor& d = *static_cast<Descriptor*>(descriptor);
  if (d.kind == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR) return find_by_index(d);
  if (d.kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
    insist(Problem(d).mirrors(), "the shapes do not fit");
  if (d.kind != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return CUDNN_STATUS_SUCCESS;
  built_plans++;
  bool fails = engine_of(d.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)).index == UNBUILDABLE;
  return fails ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity, int64_t* count,
                                       void* array) {
  const Descriptor& d = *static_cast<Descriptor*>(descriptor);
  auto parts = static_cast<Descriptor**>(array);
  auto answer = [&](cudnnBackendAttributeType_t expected, int64_t value) {
    insist(type == expected && capacity > 0, "an attribute was read as the wrong type");
    std::memcpy(array, &value, size_of(type));
    *count = value >= 0;
  };
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
      *count = engines_for(problem_of(d), d[CUDNN_ATTR_ENGINEHEUR_MODE]).size();
      if (capacity) *count = std::min(*count, capacity);
      for (int64_t at = 0; at < std::min(*count, capacity); at++)
        parts[at]->attributes = {{HEURISTICS, {int64_t(&d)}}, {PLACE, {at}}};
      break;
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_ENGINECFG_KNOB_CHOICES:
      parts[0]->attributes = d.attributes, *count = 1;
      break;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
      answer(CUDNN_TYPE_INT64, engine_of(d).index);
      break;
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
      answer(CUDNN_TYPE_NUMERICAL_NOTE, engine_of(d).note);
      break;
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
      answer(CUDNN_TYPE_BEHAVIOR_NOTE, engine_of(d).behavior);
      break;
    case CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE:
      answer(CUDNN_TYPE_KNOB_TYPE, CUDNN_KNOB_TYPE_SPLIT_K_SLC);
      break;
    case CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE:
      answer(CUDNN_TYPE_INT64, engine_of(d).splits);
      break;
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      answer(CUDNN_TYPE_INT64, engine_of(d.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)).workspace);
      break;
    default:
      insist(false, "an unknown attribute was read");
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  const Descriptor& config = static_cast<Descriptor*>(plan)->part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  const Descriptor& pack = *static_cast<Descriptor*>(variant_pack);
  Problem problem = problem_of(config.part(HEURISTICS));
  Engine engine = engine_of(config);
  if (engine.index == UNRUNNABLE) return CUDNN_STATUS_NOT_SUPPORTED;

  CUcontext context;
  cuCtxGetCurrent(&context);
  insist(context == handle->context, "the handle is another context's");
  insist(++handle->users == 1, "two threads use one handle");
  const Values& ids = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  for (Tensor& tensor : problem.tensors) {
    for (size_t at = 0; at < ids.size(); at++)
      if (ids[at] == tensor.id)
        tensor.data = (char*)pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)[at];
    insist(is_allocated(tensor.data, tensor.bytes()), "a tensor overruns its memory");
    insist(int64_t(tensor.data) % tensor.alignment == 0, "a tensor is less aligned than was declared");
  }
  auto workspace = (double*)pack[CUDNN_ATTR_VARIANT_PACK_WORKSPACE];
  insist(is_allocated(workspace, engine.workspace) && int64_t(workspace) % 256 == 0,
         "the workspace will not do");
  enqueue(handle->stream, [=] { problem.run(workspace, engine.error); });
  handle->users--;
  return CUDNN_STATUS_SUCCESS;
}
