// The exported functions for convolution and pooling. Each checks its arguments before it touches CUDA.
#include <atomic>
#include <mutex>

#include "cobia.h"
#include "conv.h"
#include "guarded.h"

struct cobia_conv_plan {
  const cobia_conv_problem problem;
  void* const context;
  cobia::ConvPlan plan;
  mutable std::mutex mutex = {};
};

namespace cobia {
namespace {

std::atomic<bool> tf32_allowed = false;

[[gnu::noinline]] int32_t convolve(const char* function, const cobia_conv_problem& problem,
                                   COBIA_CONV_MEMORY) {
  return guarded(function, [&] {
    Convolution conv = convolution_of(problem, tf32_allowed);
    ConvCall call{operands_of(problem, a, b, result), workspace, workspace_bytes, stream};
    ContextScope scope(context_for(result));
    Session& session = scope.session();
    session.plans().run(session, conv.aligned_as(call.operands), call);
  });
}

void launch_pool(Kernel kernel, int dtype, const Arguments& arguments, void* stream) {
  ContextScope scope(context_for(arguments.result));
  scope.session().launch(kernel, dtype, arguments, stream);
}

[[gnu::noinline]] int32_t pool(const char* function, Kernel kernel, const PoolProblem& problem,
                               bool count_padding, COBIA_POOL_MEMORY_fw) {
  return guarded(function, [&] {
    Geometry g = geometry_of(problem);
    require_tensor("x", x, problem.dtype);
    require_tensor("y", y, problem.dtype);
    Arguments arguments{
        .geometry = g, .x = x, .result = y, .count = count_of(g, Y), .count_padding = count_padding};
    launch_pool(kernel, problem.dtype, arguments, stream);
  });
}

[[gnu::noinline]] int32_t pool(const char* function, Kernel kernel, const PoolProblem& problem,
                               bool count_padding, COBIA_POOL_MEMORY_bw) {
  return guarded(function, [&] {
    Geometry g = geometry_of(problem);
    require_tensor("y", y, problem.dtype);
    require_tensor("dy", dy, problem.dtype);
    require_tensor("x", x, problem.dtype);
    require_tensor("dx", dx, problem.dtype);
    Arguments arguments{.geometry = g,
                        .x = x,
                        .y = y,
                        .dy = dy,
                        .result = dx,
                        .count = count_of(g, X),
                        .count_padding = count_padding};
    launch_pool(kernel, problem.dtype, arguments, stream);
  });
}

// The parts of the functions' names, as values.
constexpr int32_t f32 = COBIA_F32, f64 = COBIA_F64, f16 = COBIA_F16, bf16 = COBIA_BF16;
constexpr int32_t fw = COBIA_FW, bw_data = COBIA_BW_DATA, bw_filter = COBIA_BW_FILTER;

}  // namespace
}  // namespace cobia

using namespace cobia;

const char* cobia_last_error() { return last_error; }
const char* cobia_version() { return COBIA_VERSION; }
void cobia_set_tf32(int32_t enabled) { tf32_allowed = enabled; }

#define ARRAY_1(name) {name##_w}
#define ARRAY_2(name) {name##_h, name##_w}
#define ARRAY_3(name) {name##_d, name##_h, name##_w}

#define CONV_SIZES(ARRAY) \
  batch, c_in, c_out, ARRAY(in), ARRAY(out), ARRAY(kernel), ARRAY(stride), ARRAY(pad), ARRAY(dilation)
#define CONV_MEMORY a, b, result, workspace, workspace_bytes, stream
#define DEFINE_CONV(n, direction, dtype)                                                                     \
  COBIA_CONV(n, direction, dtype) {                                                                          \
    return convolve(__func__, {false, n, direction, dtype, CONV_SIZES(ARRAY_##n), {}, groups}, CONV_MEMORY); \
  }
#define DEFINE_CONV_TRANSPOSE(n, direction, dtype)                                                     \
  COBIA_CONV_TRANSPOSE(n, direction, dtype) {                                                          \
    return convolve(__func__,                                                                          \
                    {true, n, direction, dtype, CONV_SIZES(ARRAY_##n), ARRAY_##n(output_pad), groups}, \
                    CONV_MEMORY);                                                                      \
  }

#define POOL_SIZES(ARRAY) batch, channels, ARRAY(in), ARRAY(out), ARRAY(window), ARRAY(stride), ARRAY(pad)
#define POOL_MEMORY_fw x, y, stream
#define POOL_MEMORY_bw y, dy, x, dx, stream
#define DEFINE_MAX_POOL(n, direction, dtype)                                                      \
  COBIA_MAX_POOL(n, direction, dtype) {                                                           \
    return pool(__func__, Kernel::max_pool_##direction, {n, dtype, POOL_SIZES(ARRAY_##n)}, false, \
                POOL_MEMORY_##direction);                                                         \
  }
#define DEFINE_AVG_POOL(n, direction, dtype)                                               \
  COBIA_AVG_POOL(n, direction, dtype) {                                                    \
    return pool(__func__, Kernel::avg_pool_##direction, {n, dtype, POOL_SIZES(ARRAY_##n)}, \
                count_include_pad, POOL_MEMORY_##direction);                               \
  }

COBIA_EACH(DEFINE_CONV, fw);
COBIA_EACH(DEFINE_CONV, bw_data);
COBIA_EACH(DEFINE_CONV, bw_filter);
COBIA_EACH(DEFINE_CONV_TRANSPOSE, fw);
COBIA_EACH(DEFINE_CONV_TRANSPOSE, bw_data);
COBIA_EACH(DEFINE_CONV_TRANSPOSE, bw_filter);
COBIA_EACH(DEFINE_MAX_POOL, fw);
COBIA_EACH(DEFINE_MAX_POOL, bw);
COBIA_EACH(DEFINE_AVG_POOL, fw);
COBIA_EACH(DEFINE_AVG_POOL, bw);

int32_t cobia_conv_plan_create(const cobia_conv_problem* problem, cobia_conv_plan** plan) {
  return guarded(__func__, [&] {
    require(plan, "plan is null");
    *plan = nullptr;
    require(problem, "problem is null");
    Convolution conv = convolution_of(*problem, tf32_allowed);
    void* context = context_for(nullptr);
    ContextScope scope(context);
    *plan = new cobia_conv_plan{*problem, context, ConvPlan(conv, scope.session().handle_on(nullptr))};
  });
}

size_t cobia_conv_plan_workspace_size(const cobia_conv_plan* plan) {
  if (!plan) return 0;
  std::lock_guard lock(plan->mutex);
  return plan->plan.workspace();
}

int32_t cobia_conv_plan_engine(const cobia_conv_plan* plan) {
  if (!plan) return -1;
  std::lock_guard lock(plan->mutex);
  return plan->plan.engine_index();
}

int32_t cobia_conv_plan_run(cobia_conv_plan* plan, COBIA_CONV_MEMORY) {
  return guarded(__func__, [&] {
    require(plan, "plan is null");
    ConvCall call{operands_of(plan->problem, a, b, result), workspace, workspace_bytes, stream};
    ContextScope scope(plan->context);
    Session& session = scope.session();
    Convolution aligned = plan->plan.convolution().aligned_as(call.operands);
    if (aligned != plan->plan.convolution()) return session.plans().run(session, aligned, call);
    std::lock_guard lock(plan->mutex);
    plan->plan.run(session, call);
  });
}

void cobia_conv_plan_destroy(cobia_conv_plan* plan) { delete plan; }
