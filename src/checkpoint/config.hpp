#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/json.hpp"

namespace samebits {

// config.json, or an object inside it. Reading an option takes it out, so what remains at the end is what
// nobody understood. Null counts as absent. Refusals name the option.
//
// Each number and flag that is read, or its default, also joins the config's meaning, whose hash receipts
// store. So an option that a later release starts to read may join it only where it departs from what was
// assumed.
class Config {
 public:
  static constexpr std::int64_t kMaxSize = std::int64_t{1} << 24;

  explicit Config(Json options) : Config(std::move(options), "", std::make_shared<Json>()) {}

  [[nodiscard]] bool has(const std::string& key) const { return !options_.value(key, Json()).is_null(); }
  [[nodiscard]] bool is_null(const std::string& key) const { return options_.contains(key) && !has(key); }
  [[nodiscard]] std::vector<std::string> keys() const;

  // That of the whole file so far, by the options' bare names.
  [[nodiscard]] const Json& meaning() const { return *meaning_; }
  // For what follows from other options, or has several spellings. These leave the meaning.
  void means(const std::string& key, Json value, std::initializer_list<const char*> in_place_of = {});

  Json take(const std::string& key);
  // Without a fallback, the option is required.
  std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {});  // 1 to kMaxSize.
  std::int64_t count(const std::string& key, std::int64_t fallback);                     // 0 to kMaxSize.
  std::int64_t size_at_most(const std::string& key, std::int64_t limit,
                            std::optional<std::int64_t> fallback = {});
  std::int64_t multiple_of(const std::string& key, std::int64_t unit, std::int64_t limit,
                           std::int64_t fallback);
  double positive(const std::string& key, std::optional<double> fallback = {});
  double positive_within(const std::string& key, double least, double most,
                         std::optional<double> fallback = {});
  bool flag(const std::string& key, bool fallback);
  Json one_of(const std::string& key, const std::vector<Json>& supported, const Json& fallback = {});
  // The option must have this value.
  void require(const std::string& key, const Json& value) { one_of(key, {value}); }
  // The option is absent or has this value.
  void allow_only(const std::string& key, const Json& value) { one_of(key, {value}, value); }
  // An absent section is an empty one.
  Config section(const std::string& key);

  // Moves an option from its old place to `key`, and refuses two values that disagree.
  void adopt(const std::string& key, Config& old_owner, const std::string& old_key);
  // For options that change no result. A `*` in a pattern matches anything.
  void drop(std::initializer_list<const char*> patterns);
  // For a value that means the same as none.
  void drop_if(const std::string& key, const Json& value) {
    if (options_.value(key, Json()) == value) options_.erase(key);
  }
  // Refuses any remaining option that is not null, false or empty.
  void refuse_untaken() const;
  [[noreturn]] void refuse_option(const std::string& key, std::string_view problem) const;

 private:
  Config(Json options, std::string prefix, std::shared_ptr<Json> meaning);

  std::int64_t whole_number(const std::string& key, std::int64_t least, std::optional<std::int64_t> fallback);
  Json take_or(const std::string& key, const Json& fallback);

  Json options_;
  std::string prefix_;  // Such as "rope_parameters.".
  std::shared_ptr<Json> meaning_;
};

}  // namespace samebits
