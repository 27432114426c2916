// cobia's own kernels: loading their code on this GPU, and packing their parameters.
#pragma once

#include "call.h"

namespace cobia::runtime {

// Of the current device, as a file spells it.
std::string current_architecture();

UnsupportedGpu other_gpu(const std::string& arch, const std::string& reason);

class Function {
 public:
  // From the cubin if this GPU runs code for `arch`, and else from the PTX.
  Function(const Module& module, const std::string& arch);

  // It must not outlive this function, nor `launch`.
  std::unique_ptr<Call> call(const Launch& launch);

 private:
  class KernelCall;

  std::string name_;
  LoadedModule module_;
  void* handle_;
  std::vector<size_t> starts_, ends_ = {0};  // Of its parameters. The ends follow a zero.
  unsigned shared_ = 0;                      // That it may have. Launches share it, so it never falls.
};

}  // namespace cobia::runtime
