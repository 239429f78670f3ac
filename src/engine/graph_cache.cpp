#include "engine/graph_cache.hpp"

#include <algorithm>

#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "core/stream.hpp"

namespace samebits {
namespace {

constexpr std::size_t kMaxGraphs = 64;  // Each takes a few megabytes of the GPU.
constexpr std::int64_t kShortestContext = 256;

// 1, 2, 4, 8, and from there four steps to each doubling, of at least 8.
std::int64_t padded_rows(std::int64_t rows) {
  return rows <= 8 ? power_of_two(rows) : round_up(rows, std::max<std::int64_t>(8, power_of_two(rows) / 8));
}

}  // namespace

PassShape GraphCache::padded(PassShape shape, const PassShape& capacity) {
  shape.outputs = std::min(padded_rows(shape.outputs), capacity.outputs);
  shape.rows = shape.gathers ? std::min(padded_rows(shape.rows), capacity.rows) : shape.outputs;
  shape.pieces = std::min(padded_rows(shape.pieces), capacity.pieces);
  shape.context = power_of_two(std::max(shape.context, kShortestContext));
  return shape;
}

void GraphCache::run(const PassShape& shape, const std::function<void()>& body) {
  if (!device_.is_cuda()) return body();
  if (const auto found = graphs_.find(shape); found != graphs_.end()) {
    found->second.last_use = ++uses_;
    found->second.replay();
    ++replays_;
    return;
  }
  body();
  if (graphs_.size() == kMaxGraphs)
    graphs_.erase(
        std::ranges::min_element(graphs_, {}, [](const auto& entry) { return entry.second.last_use; }));
  graphs_.emplace(shape, Graph{capture_graph(device_, stream_, body), ++uses_});
  ++captures_;
}

}  // namespace samebits
