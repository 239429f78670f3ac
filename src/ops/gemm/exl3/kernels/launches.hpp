// The launches that make up an EXL3 linear call on a GPU, and the buffers that they pass on.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "core/variant.hpp"
#include "ops/gemm/exl3/kernels/problem.hpp"
#include "samebits/activation.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits::exl3 {

// The transformed input is f16, and each k-block of it is laid out for the instruction that reads it.
enum class InputLayout : std::uint8_t {
  // For mma.sync: [rows / 8][k-block][step / 2][row % 8][tile in the k-block][step % 2][the tile's 4 rows in
  // the step].
  fragments,
  // For wgmma: [rows][K], sorted by place_in_k_block.
  sorted_rows,
};

struct Buffers {
  F16* input;       // Its rows are padded to a multiple of 8, and the padding is never written.
  float* partials;  // [segment][rows][N] by partial_place(); null where one block walks all segments.
};

struct Job {
  Problem problem;
  Buffers buffers;
};

// Layers that share launches. They have the same rows, depth and segments.
using Jobs = std::span<const Job>;
inline constexpr int kMaxJobs = Exl3Linears::kMaxLayers;

void launch_input_transform(Jobs jobs, InputLayout layout, int tile_rows, Stream stream);

// Adds the segments' sums in order, transforms and stores them.
void launch_output_transform(Jobs jobs, Stream stream);
// The same for gate and up, which stores their activation.
void launch_activating_transform(Jobs jobs, const Activation& activation, Stream stream);

// On mma.sync, one warp for each tile column and segment, in blocks of `rows` rows (8 or 16). Writes
// partials. Without an input buffer, it transforms the input itself. For one layer.
void launch_warp_product(Jobs jobs, const Launch& launch, int rows);

// The same for several layers at once, in blocks of 8 rows.
void launch_shared_warp_product(Jobs jobs, const Launch& launch);

// That again for the portable set, as one kernel for all widths.
void launch_portable_warp_product(Jobs jobs, const Launch& launch);

// The shared memory that these three need: a segment of that many rows.
inline std::size_t staged_bytes(const Problem& problem, int rows) {
  return sizeof(F16) * problem.segments.k_blocks * kKBlockSize * rows;
}

// On wgmma, in tiles of `Rows` rows by 128 columns. Writes partials if there is a buffer, or else the output.
// Unless it is Shared, the layers take turns.
template <int Rows, bool Shared>
void launch_tile_product(Jobs jobs, const Launch& launch);

// The same tiles on mma.sync, for the portable set. `Rows` is 16, 32, 64 or 128. Layers share one launch.
template <int Rows>
void launch_mma_product(Jobs jobs, const Launch& launch);

// How a variant strings the stages together, and shares out its workspace.
struct LaunchPlan {
  InputLayout layout;
  int tile_rows;
  bool transforms_input;  // The product does, so that no kernel runs before it.
  bool splits;            // The product leaves partials for the output transform.
};

using Product = std::function<void(Jobs, const Launch&)>;

// At most the size of Q in f16: a call with more rows than that allows is run in parts.
std::size_t workspace_bytes(const Problem& problem, const LaunchPlan& launch_plan);

void launch_in_parts(const Problem& problem, const LaunchPlan& launch_plan, const Product& product,
                     const Launch& launch);

// The same for layers that share their launches, and take all of their rows at once.
std::size_t workspace_bytes_together(std::span<const Problem> problems, const LaunchPlan& launch_plan);
void launch_together(std::span<const Problem> problems, const LaunchPlan& launch_plan, const Product& product,
                     const Launch& launch, const Activation* activation = nullptr);

// A linear variant in terms of a Problem, which lets a measurement run it with other segments.
struct Schedule {
  std::string_view name;
  LaunchPlan launch_plan;
  void (*product)(Jobs, const Launch&);
  bool (*takes)(const Problem&);
  Sets sets = Sets::hopper;
};

std::span<const Schedule> linear_schedules();

}  // namespace samebits::exl3
