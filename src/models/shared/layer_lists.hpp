#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.hpp"
#include "runtime/forward.hpp"

namespace samebits {

// The layers whose entry in the list `key` is `kind` and none of `others`; or nothing if there is no such
// list.
std::optional<std::set<std::int64_t>> take_layers_of_kind(Config& config, const ModelSizes& sizes,
                                                          const std::string& key, const Json& kind,
                                                          const std::vector<Json>& others);

// The layers for which `holds` is true.
template <class Predicate>
std::set<std::int64_t> layers_where(const ModelSizes& sizes, const Predicate& holds) {
  std::set<std::int64_t> found;
  for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
    if (holds(layer)) found.insert(layer);
  }
  return found;
}

}  // namespace samebits
