// Reading parsed JSON strictly. A value of the wrong type or out of range is refused by its path.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "error.h"

namespace cobia::runtime {

class Field {
 public:
  Field(const nlohmann::json& value, std::string path) : value_(&value), path_(std::move(path)) {}

  void require(bool holds, const char* complaint) const {
    if (!holds) throw InvalidFile(text(path_, " ", complaint));
  }

  bool is_null() const { return value_->is_null(); }
  bool is_text() const { return value_->is_string(); }
  bool has(const char* key) const { return value_->contains(key); }

  Field operator[](const char* key) const {
    require(has(key), text("has no ", key).c_str());
    return {value_->at(key), text(path_, ".", key)};
  }

  int64_t number(int64_t least, int64_t most) const {
    require(value_->is_number_integer(), "is not an integer");
    bool fits = !value_->is_number_unsigned() || value_->get<uint64_t>() <= INT64_MAX;
    require(fits && least <= value_->get<int64_t>() && value_->get<int64_t>() <= most, "is out of range");
    return value_->get<int64_t>();
  }
  int64_t number() const { return number(INT64_MIN, INT64_MAX); }
  int small(int least = INT32_MIN) const { return int(number(least, INT32_MAX)); }
  size_t index(size_t count) const { return number(0, int64_t(count) - 1); }

  bool flag() const {
    require(value_->is_boolean(), "is not true or false");
    return value_->get<bool>();
  }

  const std::string& string() const {
    require(is_text(), "is not a string");
    return value_->get_ref<const std::string&>();
  }

  // From hexadecimal.
  std::string bytes() const {
    const std::string& digits = string();
    require(digits.size() % 2 == 0 && digits.find_first_not_of(DIGITS) == digits.npos, "is not hexadecimal");
    std::string found;
    for (size_t at = 0; at < digits.size(); at += 2)
      found += char(DIGITS.find(digits[at]) << 4 | DIGITS.find(digits[at + 1]));
    return found;
  }

  std::vector<Field> items(size_t least = 0, size_t most = SIZE_MAX) const {
    require(value_->is_array(), "is not a list");
    require(least <= value_->size() && value_->size() <= most, "has a wrong length");
    std::vector<Field> found;
    for (const auto& item : *value_) found.emplace_back(item, text(path_, "[", found.size(), "]"));
    return found;
  }

  std::pair<Field, Field> pair() const {
    auto both = items(2, 2);
    return {both[0], both[1]};
  }

  template <class T> std::vector<T> numbers(int64_t least, int64_t most, size_t count) const {
    std::vector<T> found;
    for (const Field& item : items(count, count)) found.push_back(T(item.number(least, most)));
    return found;
  }

  std::vector<std::pair<std::string, Field>> members() const {
    require(value_->is_object(), "is not an object");
    std::vector<std::pair<std::string, Field>> found;
    for (const auto& member : value_->items())
      found.emplace_back(member.key(), Field(member.value(), "an item of " + path_));
    return found;
  }

 private:
  static constexpr std::string_view DIGITS = "0123456789abcdef";

  const nlohmann::json* value_;
  std::string path_;
};

inline nlohmann::json parse_json(std::string_view source, const char* what) {
  auto value = nlohmann::json::parse(source, nullptr, /*allow_exceptions=*/false);
  if (value.is_discarded()) throw InvalidFile(text(what, " is not JSON"));
  return value;
}

}  // namespace cobia::runtime
