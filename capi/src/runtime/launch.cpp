#include "launch.h"

#include <cstring>

namespace cobia::runtime {
namespace {

constexpr int PORTABLE_CLUSTER = 8;  // Blocks.

struct alignas(128) EncodedMap {  // CUtensorMap
  char bytes[128];
};

// As src/cobia/driver/tensor_map.py: 16-bit elements, with zeros around, swizzled as wide as the box.
EncodedMap encode(const TensorMap& map, DeviceAddress address) {
  const int type = CU_TENSOR_MAP_DATA_TYPE_UINT16, interleave = CU_TENSOR_MAP_INTERLEAVE_NONE;
  const int promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B, zeros = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  const int swizzle = map.box[0] == 16   ? CU_TENSOR_MAP_SWIZZLE_32B
                      : map.box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_128B;
  uint64_t strides[5] = {};  // Never null, even for one dimension.
  uint32_t steps[5] = {1, 1, 1, 1, 1};
  std::ranges::copy(map.strides, strides);
  std::ranges::copy(map.steps, steps + 1);
  EncodedMap encoded;
  if (map.steps.empty())
    DRIVER(cuTensorMapEncodeTiled, &encoded, type, map.sizes.size(), pointer_to(address), map.sizes.data(),
           strides, map.box.data(), steps, interleave, swizzle, promotion, zeros);
  else
    DRIVER(cuTensorMapEncodeIm2col, &encoded, type, map.sizes.size(), pointer_to(address), map.sizes.data(),
           strides, map.lower.data(), map.upper.data(), map.box[0], map.box[1], steps, interleave, swizzle,
           promotion, zeros);
  return encoded;
}

std::string_view code_for(const Module& module, const Gpu& made_on) {
  const std::string& arch = made_on.arch;
  const int made_for = std::atoi(arch.c_str() + 3), here = compute_capability();
  if (here == made_for || (!arch.ends_with('a') && here / 10 == made_for / 10 && here > made_for))
    return module.cubin;
  if (here < made_for) throw other_gpu(made_on, "it is older");
  if (!module.ptx)
    throw other_gpu(made_on, text("it lacks instructions that the kernel ", module.kernel, " has"));
  return *module.ptx;
}

}  // namespace

Gpu current_gpu() {
  const int capability = compute_capability();
  return {text("sm_", capability, capability == 90 ? "a" : ""),
          device_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
}

UnsupportedGpu other_gpu(const Gpu& made_on, const std::string& reason) {
  const Gpu here = current_gpu();
  return UnsupportedGpu(text("the program was exported on ", made_on.arch, " with ", made_on.sms,
                             " SMs, and this GPU (", here.arch, " with ", here.sms,
                             ") cannot run it: ", reason, ". Export it on such a GPU"));
}

// The parameters are the operands' addresses, the scalars, and last one array of tensor maps.
class Function::KernelCall : public Call {
 public:
  KernelCall(const Function& function, const Launch& launch) : function_(function), launch_(launch) {
    for (const auto& [id, words] : launch.attributes) {
      attributes_.push_back({id, {}});
      std::ranges::copy(words, attributes_.back().words);
    }
  }

  void enqueue(const Site& site) override {
    std::vector<char> packed(function_.ends_.back());
    char* const scalars = packed.data() + 8 * launch_.operands;
    for (size_t at = 0; at < launch_.operands; at++)
      std::memcpy(&packed[8 * at], &site.operands[at].address, 8);
    std::ranges::copy(launch_.scalars, scalars);
    if (launch_.bad_index_at) std::memcpy(scalars + *launch_.bad_index_at, &site.bad_index, 8);
    for (const auto& [operand, at] : launch_.read_only_flags)
      scalars[at] = site.operands[operand].is_read_only;

    std::vector<void*> parameters;
    for (size_t start : function_.starts_) parameters.push_back(packed.data() + start);
    std::vector<EncodedMap> maps;
    for (const TensorMap& map : launch_.tensor_maps)
      maps.push_back(encode(map, site.operands[map.operand].address));
    if (!maps.empty()) parameters.back() = maps.data();

    const auto &grid = launch_.grid, &block = launch_.block;
    const LaunchConfig config{
        {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, launch_.shared, site.stream,
        attributes_.data(),          unsigned(attributes_.size())};
    check_driver(driver().cuLaunchKernelEx(&config, function_.handle_, parameters.data(), nullptr),
                 text("launching ", function_.name_).c_str());
  }

 private:
  const Function& function_;
  const Launch& launch_;
  std::vector<LaunchAttribute> attributes_;
};

Function::Function(const Module& module, const Gpu& made_on) : made_on_(made_on), name_(module.kernel) {
  const std::string image(code_for(module, made_on));  // Aligned, and with a zero at its end.
  void* loaded;
  check_driver(driver().cuModuleLoadData(&loaded, image.c_str()), text("loading ", name_).c_str());
  module_.reset(loaded);
  DRIVER(cuModuleGetFunction, &handle_, loaded, name_.c_str());
  size_t start, size;
  int status;
  while (!(status = recent_driver().cuFuncGetParamInfo(handle_, starts_.size(), &start, &size))) {
    starts_.push_back(start);
    ends_.push_back(start + size);
  }
  if (status != CUDA_ERROR_INVALID_VALUE) check_driver(status, "cuFuncGetParamInfo");  // That ends the list.
}

std::unique_ptr<Call> Function::call(const Launch& launch) {
  const size_t plain = 8 * launch.operands + launch.scalars.size();
  const size_t maps = sizeof(EncodedMap) * launch.tensor_maps.size();
  const bool fits =
      maps ? !starts_.empty() && ends_.end()[-2] == plain && ends_.back() - starts_.back() == maps
           : ends_.back() == plain;
  if (!fits) throw InvalidFile(text("a launch does not have the parameters of the kernel ", name_));
  if (launch.shared > shared_) {
    check_driver(
        driver().cuFuncSetAttribute(handle_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared),
        text("giving ", name_, " ", launch.shared, " bytes of shared memory").c_str());
    shared_ = launch.shared;
  }
  const auto count = [](const std::vector<unsigned>& shape) {
    return double(shape[0]) * shape[1] * shape[2];
  };
  for (const auto& [id, words] : launch.attributes) {
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && count(words) > PORTABLE_CLUSTER)
      DRIVER(cuFuncSetAttribute, handle_, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE &&
        current_gpu().sms < std::min<double>(count(launch.grid), made_on_.sms))
      throw other_gpu(made_on_, text("the kernel ", name_, " needs all its blocks to be resident"));
  }
  return std::make_unique<KernelCall>(*this, launch);
}

}  // namespace cobia::runtime
