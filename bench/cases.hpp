// Every case. A file in families/ adds its own with a Registration.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/pools.hpp"
#include "bench/problem.hpp"

namespace samebits::bench {

struct ModelCase;

// The family of the shapes that only Qwen3.5-35B-A3B and Qwen3.8-Flash-Next launch, which are swept at few
// row counts.
inline constexpr const char* kHybridShapes = "hybrid_shapes";
// The same for decoding with GLM-5 and the Flash models.
inline constexpr const char* kLargeShapes = "large_model_shapes";

struct Case {
  std::string family;
  std::string name;
  bool benchmarked = false;
  std::function<Problem(Pools&)> make;
  bool swept = true;  // False where another case decides the same entry of the tuning table.
  std::shared_ptr<const ModelCase> model;  // In place of `make`.

  // The problem lasts until another case is set up in these pools.
  [[nodiscard]] Problem set_up(Pools& pools) const {
    pools.reclaim();
    return make(pools);
  }
};

struct Registration {
  // Cases run in the order of their ops' names.
  Registration(std::string_view op, std::vector<Case> (*list)());
};

std::vector<Case> all_cases();
std::vector<Case> benchmarked_cases();
std::vector<Case> swept_cases();

// Those in whose name or family the regular expression is found. Throws InvalidArgument if there are none.
std::vector<Case> matching(std::vector<Case> cases, const std::string& filter);

}  // namespace samebits::bench
