#include "bench/cases.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <regex>
#include <set>

#include "core/refuse.hpp"

namespace samebits::bench {
namespace {

auto& lists() {
  static std::multimap<std::string_view, std::vector<Case> (*)()> by_op;
  return by_op;
}

std::regex compile(const std::string& filter) {
  constexpr std::size_t kMaxLength = 4096;  // std::regex recurses over its pattern.
  if (filter.size() > kMaxLength)
    refuse("the filter has {} bytes, past the limit of {}", filter.size(), kMaxLength);
  try {
    return std::regex(filter);
  } catch (const std::regex_error& error) {
    refuse("the filter '{}' is not a regular expression: {}", filter, error.what());
  }
}

}  // namespace

Registration::Registration(std::string_view op, std::vector<Case> (*list)()) { lists().emplace(op, list); }

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto& [op, list] : lists()) std::ranges::move(list(), std::back_inserter(cases));
  return cases;
}

std::vector<Case> benchmarked_cases() {
  std::vector<Case> cases = all_cases();
  std::erase_if(cases, [](const Case& one) { return !one.benchmarked; });
  return cases;
}

std::vector<Case> swept_cases() {
  std::vector<Case> cases = all_cases();
  std::erase_if(cases, [](const Case& one) { return !one.swept; });
  return cases;
}

std::vector<Case> matching(std::vector<Case> cases, const std::string& filter) {
  const std::regex pattern = compile(filter);
  std::set<std::string> families;
  for (const Case& one : cases) families.insert(one.family);
  std::erase_if(cases, [&](const Case& one) {
    return !std::regex_search(one.name, pattern) && !std::regex_search(one.family, pattern);
  });
  if (cases.empty()) refuse("no case matches '{}'; the families are {}", filter, fmt::join(families, ", "));
  return cases;
}

}  // namespace samebits::bench
