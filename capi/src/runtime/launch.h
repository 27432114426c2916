// cobia's own kernels: loading their code on this GPU, and packing their parameters.
#pragma once

#include "call.h"

namespace cobia::runtime {

Gpu current_gpu();

UnsupportedGpu other_gpu(const Gpu& made_on, const std::string& reason);

class Function {
 public:
  // From the cubin if this GPU runs that one's code, and else from the PTX.
  Function(const Module& module, const Gpu& made_on);

  // It must not outlive this function, nor `launch`.
  std::unique_ptr<Call> call(const Launch& launch);

 private:
  class KernelCall;

  const Gpu& made_on_;
  std::string name_;
  LoadedModule module_;
  void* handle_;
  std::vector<size_t> starts_, ends_ = {0};  // Of its parameters. The ends follow a zero.
  unsigned shared_ = 0;                      // That it may have. Launches share it, so it never falls.
};

}  // namespace cobia::runtime
