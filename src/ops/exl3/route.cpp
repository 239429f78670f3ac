#include "ops/exl3/route.hpp"

#include <algorithm>

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3 {
namespace {

std::int64_t input_bytes(const Problem& problem, const Route& route, std::int64_t rows) {
  return route.transforms_input ? 0 : round_up(rows, 8) * problem.weights.depth() * 2;
}

std::int64_t bytes_for(const Problem& problem, const Route& route, std::int64_t rows) {
  return input_bytes(problem, route, rows) +
         (route.splits ? rows * problem.segments.count * problem.weights.columns() * 4 : 0);
}

// At least 8, since K and N are at least 128.
std::int64_t rows_in_part(const Problem& problem, const Route& route) {
  constexpr std::int64_t kMaxRows = 1 << 16;  // Keeps the counts of tasks small.
  const std::int64_t limit = std::int64_t{2} * problem.weights.depth() * problem.weights.columns();
  const std::int64_t most = std::min(limit / bytes_for(problem, route, 8) * 8, kMaxRows);
  return std::min<std::int64_t>(problem.rows(),
                                most < route.tile_rows ? most : most / route.tile_rows * route.tile_rows);
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem, const Route& route) {
  return bytes_for(problem, route, rows_in_part(problem, route));
}

void launch_route(const Problem& problem, const Route& route, const Product& product, const Launch& launch) {
  const std::int64_t rows = rows_in_part(problem, route);
  std::byte* workspace = launch.workspace.data();
  const Buffers buffers{
      route.transforms_input ? nullptr : reinterpret_cast<F16*>(workspace),
      route.splits ? reinterpret_cast<float*>(workspace + input_bytes(problem, route, rows)) : nullptr};
  for (std::int64_t first = 0; first < problem.rows(); first += rows) {
    const Problem part = problem.part(first, std::min(rows, problem.rows() - first));
    if (!route.transforms_input)
      launch_input_transform(part, route.layout, route.tile_rows, buffers, launch.stream);
    product(part, buffers, launch);
    if (route.splits) launch_output_transform(part, buffers, launch.stream);
  }
}

}  // namespace samebits::exl3
#endif
