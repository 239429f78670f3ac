#include "models/shared/layer_lists.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace samebits {

std::optional<std::set<std::int64_t>> take_layers_of_kind(Config& config, const ModelSizes& sizes,
                                                          const std::string& key, const Json& kind,
                                                          const std::vector<Json>& others) {
  const Json kinds = config.take(key);
  if (kinds.is_null()) return std::nullopt;
  if (!kinds.is_array() || std::ssize(kinds) != sizes.layers)
    config.refuse_option(key, fmt::format("must list {} layers, not {}", sizes.layers, brief(kinds)));
  for (const Json& each : kinds) {
    if (each != kind && std::ranges::count(others, each) == 0)
      config.refuse_option(key, fmt::format("has {}, which is not supported", brief(each)));
  }
  return layers_where(sizes, [&](std::int64_t layer) { return kinds[layer] == kind; });
}

}  // namespace samebits
