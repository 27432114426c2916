// Failures travel as exceptions, and become statuses in guarded.h.
#pragma once

#include <stdexcept>
#include <string>

namespace cobia {

struct InvalidProblem : std::runtime_error {
  using runtime_error::runtime_error;
};

struct InvalidFile : std::runtime_error {
  using runtime_error::runtime_error;
};

struct UnsupportedGpu : std::runtime_error {
  using runtime_error::runtime_error;
};

struct DriverError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct CublasLtError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct CudnnError : std::runtime_error {
  using runtime_error::runtime_error;
};

inline std::string piece(const char* words) { return words; }
inline std::string piece(const std::string& words) { return words; }
inline std::string piece(long long number) { return std::to_string(number); }

template <class... Pieces> std::string text(const Pieces&... pieces) { return (piece(pieces) + ...); }

template <class... Pieces> void require(bool valid, const Pieces&... complaint) {
  if (!valid) [[unlikely]]
    throw InvalidProblem(text(complaint...));
}

}  // namespace cobia
