#include "ops/gemm/exl3/kernels/launches.hpp"

#include <algorithm>
#include <vector>

#if SAMEBITS_HAS_CUDA
namespace samebits::exl3 {
namespace {

std::int64_t input_bytes(const Problem& problem, const LaunchPlan& launch_plan, std::int64_t rows) {
  return launch_plan.transforms_input ? 0 : round_up(rows, 8) * problem.weights.depth() * 2;
}

std::int64_t bytes_for(const Problem& problem, const LaunchPlan& launch_plan, std::int64_t rows) {
  return input_bytes(problem, launch_plan, rows) +
         (launch_plan.splits ? rows * problem.segments.count * problem.weights.columns() * 4 : 0);
}

// At least 8, since K and N are at least 128.
std::int64_t rows_in_part(const Problem& problem, const LaunchPlan& launch_plan) {
  constexpr std::int64_t kMaxRows = 1 << 16;  // Keeps the counts of tasks small.
  const std::int64_t limit = std::int64_t{2} * problem.weights.depth() * problem.weights.columns();
  const std::int64_t most = std::min(limit / bytes_for(problem, launch_plan, 8) * 8, kMaxRows);
  return std::min<std::int64_t>(problem.rows(), most < launch_plan.tile_rows
                                                    ? most
                                                    : most / launch_plan.tile_rows * launch_plan.tile_rows);
}

Buffers buffers_at(std::byte* workspace, const Problem& problem, const LaunchPlan& launch_plan,
                   std::int64_t rows) {
  return {launch_plan.transforms_input ? nullptr : reinterpret_cast<F16*>(workspace),
          launch_plan.splits ? reinterpret_cast<float*>(workspace + input_bytes(problem, launch_plan, rows))
                             : nullptr};
}

void launch_stages(Jobs jobs, const LaunchPlan& launch_plan, const Product& product, const Launch& launch,
                   const Activation* activation = nullptr) {
  if (!launch_plan.transforms_input)
    launch_input_transform(jobs, launch_plan.layout, launch_plan.tile_rows, launch.stream);
  product(jobs, launch);
  if (activation != nullptr) return launch_activating_transform(jobs, *activation, launch.stream);
  if (launch_plan.splits) launch_output_transform(jobs, launch.stream);
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem, const LaunchPlan& launch_plan) {
  return bytes_for(problem, launch_plan, rows_in_part(problem, launch_plan));
}

void launch_in_parts(const Problem& problem, const LaunchPlan& launch_plan, const Product& product,
                     const Launch& launch) {
  const std::int64_t rows = rows_in_part(problem, launch_plan);
  const Buffers buffers = buffers_at(launch.workspace.data(), problem, launch_plan, rows);
  for (std::int64_t first = 0; first < problem.rows(); first += rows) {
    const Job part{problem.part(first, std::min(rows, problem.rows() - first)), buffers};
    launch_stages({&part, 1}, launch_plan, product, launch);
  }
}

std::size_t workspace_bytes_together(std::span<const Problem> problems, const LaunchPlan& launch_plan) {
  std::size_t bytes = 0;
  for (const Problem& problem : problems) bytes += bytes_for(problem, launch_plan, problem.rows());
  return bytes;
}

void launch_together(std::span<const Problem> problems, const LaunchPlan& launch_plan, const Product& product,
                     const Launch& launch, const Activation* activation) {
  std::vector<Job> jobs;
  for (const Problem& problem : problems) {
    std::byte* own =
        launch.workspace.data() + workspace_bytes_together(problems.first(jobs.size()), launch_plan);
    jobs.push_back({problem, buffers_at(own, problem, launch_plan, problem.rows())});
  }
  launch_stages(jobs, launch_plan, product, launch, activation);
}

}  // namespace samebits::exl3
#endif
