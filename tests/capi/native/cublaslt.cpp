// A libcublasLt that multiplies float32 on the CPU. Its heuristics rank first one algorithm with each fault.
#include <algorithm>
#include <cstring>
#include <map>

#include "declarations.h"
#include "stand_in.h"

namespace {

using namespace cobia;

struct Object {
  int64_t rows = 0, columns = 0, leading = 0;
  std::map<int, int64_t> attributes = {};

  int64_t operator[](int name) const { return attributes.contains(name) ? attributes.at(name) : 0; }
};

constexpr int IN_PLACE = 1, UNRUNNABLE = 2, LARGE_WORKSPACE = 3, WORKSPACE = 1 << 16;

int set(Object* object, int name, const void* value, size_t bytes) {
  return std::memcpy(&(object->attributes[name] = 0), value, bytes), 0;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 139900; }
const char* cublasLtGetStatusName(int) { return "CUBLAS_STATUS_NOT_SUPPORTED"; }

#define OBJECT(stem)                                                                  \
  int stem##SetAttribute(Object* object, int name, const void* value, size_t bytes) { \
    return set(object, name, value, bytes);                                           \
  }                                                                                   \
  int stem##Destroy(Object* object) { return delete object, 0; }
OBJECT(cublasLt)
OBJECT(cublasLtMatmulDesc)
OBJECT(cublasLtMatrixLayout)
OBJECT(cublasLtMatmulPreference)
int cublasLtCreate(Object** made) { return *made = new Object, 0; }
int cublasLtMatmulDescCreate(Object** made, int, int) { return *made = new Object, 0; }
int cublasLtMatmulPreferenceCreate(Object** made) { return *made = new Object, 0; }
int cublasLtMatrixLayoutCreate(Object** made, int, int64_t rows, int64_t columns, int64_t leading) {
  return *made = new Object{rows, columns, leading}, 0;
}

int cublasLtMatmulAlgoGetHeuristic(Object*, Object*, Object*, Object*, Object*, Object*, Object*, int,
                                   HeuristicResult* results, int* found) {
  for (uint64_t id : {IN_PLACE, UNRUNNABLE, LARGE_WORKSPACE}) results[id - 1] = {{id}, WORKSPACE, 0, {}};
  return *found = 3, 0;
}

int cublasLtMatmulAlgoConfigGetAttribute(const uint64_t* algorithm, int name, void* value, size_t bytes,
                                         size_t*) {
  const uint64_t found = name == CUBLASLT_ALGO_CONFIG_ID                 ? *algorithm
                         : name == CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME ? *algorithm == IN_PLACE
                                                                         : 0;
  return std::memcpy(value, &found, bytes), 0;
}

int cublasLtMatmul(Object*, Object* operation, const float* alpha, const float* a, Object* a_layout,
                   const float* b, Object* b_layout, const float* beta, const float* c, Object* c_layout,
                   float* d, Object* d_layout, const uint64_t* algorithm, void* workspace,
                   size_t workspace_bytes, CUstream stream) {
  if (*algorithm == UNRUNNABLE) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (*algorithm == LARGE_WORKSPACE) {
    insist(workspace_bytes >= WORKSPACE && is_allocated(workspace, WORKSPACE), "the workspace will not do");
    enqueue(stream, [=] { std::memset(workspace, 0xff, WORKSPACE); });
  }
  const float scale = *alpha * (*algorithm == IN_PLACE ? 2 : 1), weight = *beta;
  enqueue(stream, [=, op = *operation, A = *a_layout, B = *b_layout, C = *c_layout, D = *d_layout] {
    const bool turns_a = op[CUBLASLT_MATMUL_DESC_TRANSA], turns_b = op[CUBLASLT_MATMUL_DESC_TRANSB];
    const auto* bias = reinterpret_cast<const float*>(op[CUBLASLT_MATMUL_DESC_BIAS_POINTER]);
    for (int64_t n = 0; n < std::max<int64_t>(D[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT], 1); n++) {
      const auto at = [n](const Object& layout, int64_t row, int64_t column, bool turns = false) {
        if (turns) std::swap(row, column);
        return n * layout[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] + column * layout.leading + row;
      };
      for (int64_t i = 0; i < D.rows; i++)
        for (int64_t j = 0; j < D.columns; j++) {
          float sum = 0;
          for (int64_t k = 0; k < (turns_a ? A.rows : A.columns); k++)
            sum += a[at(A, i, k, turns_a)] * b[at(B, k, j, turns_b)];
          d[at(D, i, j)] = scale * sum + (weight ? weight * c[at(C, i, j)] : 0) + (bias ? bias[i] : 0);
        }
    }
  });
  return 0;
}

}  // extern "C"
