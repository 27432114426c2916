// What a file says about its program, once every index and offset in it has been checked.
// docs/export-format.md describes each field. Views point into the file.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "container.h"

namespace cobia::runtime {

constexpr int ARENA = -1, NO_BASE = -2;  // Bases, besides an entry's inputs, its outputs and the blocks.

struct Port {
  std::string name;
  int dtype;
  std::vector<int64_t> shape;
  size_t bytes;
};

struct Block {
  enum Role { constant, state, random } role;
  size_t bytes;
  std::optional<std::string_view> data;  // With none it starts as zeros.
};

struct Module {
  std::string kernel;
  std::string_view cubin;
  std::optional<std::string_view> ptx;
};

struct TensorMap {
  size_t operand;
  std::vector<uint64_t> sizes, strides;
  std::vector<uint32_t> box, steps;  // It is in im2col mode if it has steps.
  std::vector<int> lower, upper;
};

struct Launch {
  size_t module;
  std::vector<unsigned> grid, block;
  unsigned shared;
  std::vector<std::pair<int, std::vector<unsigned>>> attributes;
  size_t operands;
  std::string scalars;
  std::optional<size_t> bad_index_at;
  std::vector<std::pair<size_t, size_t>> read_only_flags;  // An operand, and a place in `scalars`.
  std::vector<TensorMap> tensor_maps;
};

struct Copy {
  size_t bytes;
};

struct Fill {
  unsigned char byte;
  size_t bytes;
};

struct CudnnProblem {
  struct Setting {
    int attribute, type;
    int64_t length;
    std::string values;
    std::vector<size_t> descriptors;  // In place of values.
  };
  struct Record {
    int kind;
    std::vector<Setting> settings;
  };

  std::vector<Record> descriptors;
  std::vector<size_t> operations;
  std::vector<std::optional<int64_t>> operands;  // The id of each that the graph uses.
  std::vector<std::pair<int64_t, std::string>> scalars;
  int64_t engine;
  std::vector<std::pair<int, int64_t>> knobs;
  size_t workspace;
  std::set<std::string> facts;
  std::optional<std::string_view> plan;
};

struct CublasLtProblem {
  struct Matrix {
    int64_t rows, columns, leading, batch_stride;
    int align, type;
    bool transposed;
  };

  std::array<Matrix, 4> matrices;  // A, B, C and D.
  int batch, compute_type, scale_type, epilogue;
  bool beta, exact_partial_sums;
  std::array<uint64_t, 8> algorithm;
  size_t workspace;
};

using StoredCall = std::variant<Launch, Copy, Fill, CudnnProblem, CublasLtProblem>;

struct Pointer {
  int64_t base, offset;
};

struct Command {
  size_t call;
  std::vector<Pointer> operands;
};

struct Branch {
  size_t start, stop, join;
};

struct Entry {
  std::string name;
  std::vector<Port> ports;  // Its inputs, and then its outputs.
  size_t inputs;
  std::vector<Command> commands;
  std::vector<Branch> branches;
  std::set<int64_t> writes;
};

struct Gpu {
  std::string arch;
  int sms;

  bool operator==(const Gpu&) const = default;
};

struct Manifest {
  Gpu gpu;
  size_t cudnn, cublaslt;  // Their versions, or 0.
  std::map<std::string, std::string> metadata;
  size_t arena;
  std::vector<Block> blocks;
  std::vector<Module> modules;
  std::vector<StoredCall> calls;
  std::vector<Entry> entries;
};

Manifest read_manifest(std::string_view file);

// Null and 0 if there is no such dtype.
const char* dtype_name(int dtype);
size_t dtype_size(int dtype);

// Of a cudaDataType_t.
size_t element_size(int type);

}  // namespace cobia::runtime
