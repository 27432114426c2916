// The file: a safetensors file of byte arrays, of which one is the manifest and the last a checksum.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace cobia::runtime {

using Arrays = std::map<std::string, std::string_view>;  // Views of the file.

constexpr size_t MOST_JSON_BYTES = 64 << 20;  // Of the header, and of the manifest.

uint64_t checksum(std::string_view bytes);

// Having checked that the file is a program, of a version that we read, and whole.
Arrays arrays_in(std::string_view file);

class MappedFile {
 public:
  explicit MappedFile(const char* path);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return {static_cast<const char*>(start_), size_}; }

 private:
  void* start_ = nullptr;
  size_t size_ = 0;
};

}  // namespace cobia::runtime
