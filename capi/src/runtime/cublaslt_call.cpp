// A product of cuBLASLt's, with the stored algorithm or else the heuristics' first.
#include <bit>

#include "call.h"

namespace cobia::runtime {
namespace {

constexpr size_t MOST_ALGORITHM_WORKSPACE = 32 << 20;  // At most, or else as much as was planned.
constexpr int MOST_ALGORITHMS = 32;
constexpr int64_t LONGEST_GEMV = 3'145'680;
// The cluster shapes of up to four blocks: automatic, 1x1, 2x1, 4x1, 1x2, 2x2, 1x4, 3x1 and 1x3.
constexpr uint16_t SMALL_CLUSTERS[] = {0, 2, 3, 4, 5, 6, 8, 17, 32};

using Algorithm = std::array<uint64_t, 8>;

// An object of cuBLASLt's. The arguments are its three functions.
template <auto create, auto set_attribute, auto destroy> class Object {
 public:
  explicit Object(auto... arguments) {
    void* made;
    check_cublaslt((cublaslt().*create)(&made, arguments...), "making a descriptor of cuBLASLt's");
    pointer_.reset(made);
  }

  void* get() const { return pointer_.get(); }

  void set(int attribute, auto value) {
    check_cublaslt((cublaslt().*set_attribute)(get(), attribute, &value, sizeof value),
                   "setting an attribute of cuBLASLt's");
  }

 private:
  struct Destroy {
    void operator()(void* pointer) const { (cublaslt().*destroy)(pointer); }
  };

  std::unique_ptr<void, Destroy> pointer_;
};

#define OBJECT(stem) Object<&CublasLt::stem##Create, &CublasLt::stem##SetAttribute, &CublasLt::stem##Destroy>
using MatmulDesc = OBJECT(cublasLtMatmulDesc);
using MatrixLayout = OBJECT(cublasLtMatrixLayout);
using Preference = OBJECT(cublasLtMatmulPreference);

template <class T = uint32_t> T setting_of(const Algorithm& algorithm, int attribute) {
  T value;
  size_t written;
  CUBLASLT(cublasLtMatmulAlgoConfigGetAttribute, &algorithm, attribute, &value, sizeof value, &written);
  return value;
}

bool is_refused(const Algorithm& algorithm, const CublasLtProblem& problem) {
#define ALGORITHM(number) (setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID) == number)
#define IMPLIES(condition, fact) fact |= condition;
#define REFUSE(condition, reason) \
  if (condition) return true;
  REFUSE(setting_of(algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME) == CUBLASLT_REDUCTION_SCHEME_INPLACE,
         "it is not deterministic")

  const int cublas = int(cublaslt().cublasLtGetVersion()), sm = compute_capability();
  const auto cluster = setting_of<uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
  const auto [shorter, longer] = std::minmax(problem.matrices[3].rows, problem.matrices[3].columns);
  const bool large_clusters = !std::ranges::count(SMALL_CLUSTERS, cluster);
  const bool long_gemv = shorter == 1 && longer > LONGEST_GEMV, addend = problem.beta;
  const bool long_rows = std::ranges::any_of(
      problem.matrices, [](const auto& matrix) { return matrix.leading * element_size(matrix.type) >> 31; });
  bool patched_66 = false;
#define CUBLASLT_ROWS
#include "errata.def"
  return false;
}

// Alpha or beta, in the first bytes of a word.
uint64_t factor(bool is_one, int type) {
  if (!is_one) return 0;
  return type == CUDA_R_64F   ? std::bit_cast<uint64_t>(1.0)
         : type == CUDA_R_32F ? std::bit_cast<uint32_t>(1.0f)
                              : 0x3c00;
}

// Its operands are A, B, C, D, the bias and the workspace.
class CublasLtCall : public Call {
 public:
  CublasLtCall(const CublasLtProblem& problem, void* handle)
      : problem_(problem),
        handle_(handle),
        operation_(problem.compute_type, problem.scale_type),
        algorithm_(problem.algorithm),
        workspace_(problem.workspace) {
    for (const auto& matrix : problem.matrices) {
      MatrixLayout& layout = layouts_.emplace_back(matrix.type, matrix.rows, matrix.columns, matrix.leading);
      if (problem.batch == 1) continue;
      layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, problem.batch);
      layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
    }
    operation_.set(CUBLASLT_MATMUL_DESC_TRANSA, int{problem.matrices[0].transposed});
    operation_.set(CUBLASLT_MATMUL_DESC_TRANSB, int{problem.matrices[1].transposed});
    operation_.set(CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
    set_bias(16);  // The heuristics read only the alignment from it.
  }

  void enqueue(const Site& site) override {
    const auto at = [&](int operand) { return pointer_to(site.operands[operand].address); };
    const uint64_t alpha = factor(true, problem_.scale_type),
                   beta = factor(problem_.beta, problem_.scale_type);
    set_bias(site.operands[4].address);
    CUBLASLT(cublasLtMatmul, handle_, operation_.get(), &alpha, at(0), layout(0), at(1), layout(1), &beta,
             at(2), layout(2), at(3), layout(3), &algorithm_, at(5), workspace_, site.stream);
  }

  void choose_by_heuristics(Trial& trial) {
    for (int align : {16, 8})  // With less alignment, they name older algorithms.
      for (const HeuristicResult& result : heuristics(align)) {
        std::ranges::copy(result.algorithm, algorithm_.begin());
        if (result.state || is_refused(algorithm_, problem_)) continue;
        workspace_ = result.workspace;
        try {
          trial.run(*this, 5, workspace_);
        } catch (const CublasLtError&) {
          continue;
        }
        larger_workspace = workspace_ > problem_.workspace ? workspace_ : 0;
        is_replaced = true;
        return;
      }
    throw std::runtime_error("this version of cuBLASLt has no algorithm for one of the program's calls");
  }

 private:
  void* layout(int matrix) const { return layouts_[matrix].get(); }

  void set_bias(DeviceAddress address) {
    if (problem_.epilogue & CUBLASLT_EPILOGUE_BIAS)
      operation_.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address);
  }

  std::vector<HeuristicResult> heuristics(int align) const {
    Preference preference;
    preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                   std::max(problem_.workspace, MOST_ALGORITHM_WORKSPACE));
    if (problem_.exact_partial_sums)
      preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (int at = 0; at < 4; at++)
      preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + at,
                     std::min(problem_.matrices[at].align, align));
    std::vector<HeuristicResult> results(MOST_ALGORITHMS);
    int found = 0;
    const int status = cublaslt().cublasLtMatmulAlgoGetHeuristic(
        handle_, operation_.get(), layout(0), layout(1), layout(2), layout(3), preference.get(),
        MOST_ALGORITHMS, results.data(), &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_cublaslt(status, "cublasLtMatmulAlgoGetHeuristic");
    results.resize(status ? 0 : found);
    return results;
  }

  const CublasLtProblem& problem_;
  void* handle_;
  MatmulDesc operation_;
  std::vector<MatrixLayout> layouts_;
  Algorithm algorithm_;
  size_t workspace_;
};

}  // namespace

std::unique_ptr<Call> load_call(const CublasLtProblem& problem, bool is_as_tuned, Trial& trial,
                                void* handle) {
  auto call = std::make_unique<CublasLtCall>(problem, handle);
  if (!is_as_tuned)
    call->choose_by_heuristics(trial);  // An algorithm's bytes mean nothing to another version.
  return call;
}

}  // namespace cobia::runtime
