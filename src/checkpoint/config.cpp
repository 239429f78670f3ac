#include "checkpoint/config.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

#include "core/refuse.hpp"

namespace samebits {

Config::Config(Json options, std::string prefix, std::shared_ptr<Json> meaning)
    : options_(std::move(options)), prefix_(std::move(prefix)), meaning_(std::move(meaning)) {}

void Config::means(const std::string& key, Json value, std::initializer_list<const char*> in_place_of) {
  (*meaning_)[key] = std::move(value);
  for (const char* other : in_place_of) meaning_->erase(other);
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> names;
  for (const auto& option : options_.items()) names.push_back(option.key());
  return names;
}

Json Config::take(const std::string& key) {
  Json value = options_.value(key, Json());
  options_.erase(key);
  return value;
}

Json Config::take_or(const std::string& key, const Json& fallback) {
  Json value = take(key);
  if (value.is_null()) value = fallback;
  if (value.is_null()) refuse_option(key, "is missing");
  return value;
}

std::int64_t Config::whole_number(const std::string& key, std::int64_t least,
                                  std::optional<std::int64_t> fallback) {
  const Json value = take_or(key, fallback ? Json(*fallback) : Json());
  if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
      value.get<double>() > kMaxSize) {
    refuse_option(key,
                  fmt::format("must be a whole number from {} to {}, not {}", least, kMaxSize, brief(value)));
  }
  means(key, value.get<std::int64_t>());
  return value.get<std::int64_t>();
}

std::int64_t Config::size(const std::string& key, std::optional<std::int64_t> fallback) {
  return whole_number(key, 1, fallback);
}

std::int64_t Config::count(const std::string& key, std::int64_t fallback) {
  return whole_number(key, 0, fallback);
}

std::int64_t Config::size_at_most(const std::string& key, std::int64_t limit,
                                  std::optional<std::int64_t> fallback) {
  const std::int64_t value = size(key, fallback);
  if (value > limit) refuse_option(key, fmt::format("must be at most {}, not {}", limit, value));
  return value;
}

std::int64_t Config::multiple_of(const std::string& key, std::int64_t unit, std::int64_t limit,
                                 std::int64_t fallback) {
  const std::int64_t value = size_at_most(key, limit, fallback);
  if (value % unit != 0) refuse_option(key, fmt::format("must be a multiple of {}, not {}", unit, value));
  return value;
}

double Config::positive(const std::string& key, std::optional<double> fallback) {
  const Json value = take_or(key, fallback ? Json(*fallback) : Json());
  if (!value.is_number() || value.get<double>() <= 0) {
    refuse_option(key, "must be a positive number, not " + brief(value));
  }
  means(key, value.get<double>());
  return value.get<double>();
}

double Config::positive_within(const std::string& key, double least, double most,
                               std::optional<double> fallback) {
  const double value = positive(key, fallback);
  if (value < least || value > most)
    refuse_option(key, fmt::format("must be from {} to {}, not {}", least, most, value));
  return value;
}

bool Config::flag(const std::string& key, bool fallback) {
  const Json value = take_or(key, fallback);
  if (!value.is_boolean()) refuse_option(key, "must be true or false, not " + brief(value));
  means(key, value.get<bool>());
  return value.get<bool>();
}

Json Config::one_of(const std::string& key, const std::vector<Json>& supported, const Json& fallback) {
  Json value = take_or(key, fallback);
  if (std::ranges::find(supported, value) != supported.end()) return value;
  std::string choices;
  for (const Json& choice : supported) choices.append(choices.empty() ? "" : " or ").append(brief(choice));
  refuse_option(key, fmt::format("= {} is not supported, only {}", brief(value), choices));
}

Config Config::section(const std::string& key) {
  Json value = take_or(key, Json::object());
  if (!value.is_object()) refuse_option(key, "must be an object, not " + brief(value));
  return {std::move(value), prefix_ + key + ".", meaning_};
}

void Config::adopt(const std::string& key, Config& old_owner, const std::string& old_key) {
  const Json value = old_owner.take(old_key);
  if (value.is_null()) return;
  if (has(key) && options_[key] != value) {
    refuse_option(key, fmt::format("= {} contradicts {} = {}", brief(options_[key]),
                                   brief(old_owner.prefix_ + old_key), brief(value)));
  }
  options_[key] = value;
}

void Config::drop(std::initializer_list<const char*> patterns) {
  for (const std::string& key : keys()) {
    const auto matches = [&](const char* pattern) { return fnmatch(pattern, key.c_str(), 0) == 0; };
    if (std::ranges::any_of(patterns, matches)) options_.erase(key);
  }
}

void Config::refuse_untaken() const {
  for (const auto& [key, value] : options_.get_ref<const Json::object_t&>()) {
    if (value.empty() || value == false) continue;
    refuse_option(key, fmt::format("= {} is not supported", brief(value)));
  }
}

void Config::refuse_option(const std::string& key, std::string_view problem) const {
  refuse("config.json: {} {}", brief(prefix_ + key), problem);
}

}  // namespace samebits
