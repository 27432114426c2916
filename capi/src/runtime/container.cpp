#include "container.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <charconv>
#include <cstring>

#include "field.h"

namespace cobia::runtime {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr unsigned VERSION = 1;
constexpr std::string_view MAGIC = R"({"__metadata__":{"cobia_program":")";  // After the header's length.

uint64_t word_at(std::string_view file, size_t at) {
  uint64_t word;
  std::memcpy(&word, file.data() + at, sizeof word);
  return word;
}

// Before the checksum, which a later version may compute in another way.
void check_version(std::string_view file) {
  if (file.starts_with("version https://git-lfs"))
    throw InvalidFile("it is a Git LFS pointer, not the file itself; run `git lfs pull` there");
  unsigned version = 0;
  if (file.size() > 8 && file.substr(8).starts_with(MAGIC))
    std::from_chars(file.data() + 8 + MAGIC.size(), file.data() + file.size(), version);
  if (!version) throw InvalidFile("it is not an exported program, as `cobia export` writes");
  if (version != VERSION)
    throw InvalidFile(text("it has the format of version ", version, ", and this library reads ", VERSION,
                           ". Upgrade the library"));
}

}  // namespace

Arrays arrays_in(std::string_view file) {
  check_version(file);
  const size_t end = file.size() - 8;
  if (checksum(file.substr(0, end)) != word_at(file, end))
    throw InvalidFile("its checksum does not match, so it is truncated or altered");
  const uint64_t length = word_at(file, 0);
  if (length > std::min(MOST_JSON_BYTES, end - 8)) throw InvalidFile("its header is too long");

  const nlohmann::json header = parse_json(file.substr(8, length), "its header");
  const std::string_view data = file.substr(8 + length);
  Arrays arrays;
  for (const auto& [name, array] : Field(header, "the header").members()) {
    if (name == "__metadata__") continue;
    const auto [first, last] = array["data_offsets"].pair();
    const int64_t start = first.number(0, data.size());
    arrays[name] = data.substr(start, last.number(start, data.size()) - start);
  }
  return arrays;
}

MappedFile::MappedFile(const char* path) {
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // Opening a pipe must not wait.
  struct stat status{};
  const char* failure = nullptr;
  if (descriptor < 0 || fstat(descriptor, &status)) {
    failure = std::strerror(errno);
  } else if (!S_ISREG(status.st_mode)) {
    failure = "it is not a regular file";
  } else if ((size_ = status.st_size)) {
    start_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (start_ == MAP_FAILED) failure = std::strerror(errno);
  }
  if (descriptor >= 0) close(descriptor);
  if (failure) throw InvalidFile(failure);
}

MappedFile::~MappedFile() {
  if (start_) munmap(start_, size_);
}

}  // namespace cobia::runtime
