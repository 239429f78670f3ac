// The kernels before and after the product.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/gemm/exl3/kernels/hadamard.cuh"
#include "ops/gemm/exl3/kernels/launches.hpp"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/hoisted.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::exl3 {
namespace {

constexpr int kThreads = 128;
// Few enough for a block to wait on an SM beside 24 warps of the product for few rows.
constexpr int kRegisters = 64;
constexpr int kFewRows = 4;
constexpr int kRowsAtOnce = 2;  // For each thread of a tall call, to keep enough loads in flight.

// One for each index of the grid's z axis.
struct Layer {
  Side side;
  int width;
  Buffers buffers;
};

struct Layers {
  Layer of[kMaxJobs];
};

// Threads past K stay, for their warp's shuffles, and repeat the last block.
__device__ __forceinline__ int own_column(int width) {
  const int column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kVecSize;
  return column < width ? column : width - kHadamardSize + column % kHadamardSize;
}

__device__ __forceinline__ bool is_repeat(int width) {
  return static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kVecSize >= width;
}

// With few rows, the product that follows should start at once and prefetch. With many, kernels that start
// early crowd onto the few SMs that are free.
__device__ __forceinline__ void await_rows(const Side& side, int column) {
  if (side.rows.rows <= kFewRows) ptx::allow_next_kernel();
  ptx::prefetch_to_l2(side.scales + column);
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
}

template <InputLayout Layout, int Rows>
__global__ void __maxnreg__(kRegisters) transform_inputs(const __grid_constant__ Layers layers) {
  const Side& in = layers.of[blockIdx.z].side;
  const int depth = layers.of[blockIdx.z].width;
  F16* target = layers.of[blockIdx.z].buffers.input;
  const int column = own_column(depth);
  const std::int64_t first_row = std::int64_t{blockIdx.x} * Rows;
  await_rows(in, column);
  RawVec8 raw[Rows];
#pragma unroll
  for (int i = 0; i < Rows; ++i) raw[i] = load_input(in, first_row + i, column);
  const Vec8 scales = load_scales(in, column);
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    const std::int64_t row = first_row + i;
    const uint4 vec = transform_input<Layout>(in, raw[i], scales);
    if (row < in.rows.rows && !is_repeat(depth))
      *reinterpret_cast<uint4*>(target + input_place<Layout>(row, column, depth)) = vec;
  }
}

// The same for one layer in tiles, from the activation of its rows and `ups`.
__global__ void __maxnreg__(kRegisters)
    activate_and_transform(const __grid_constant__ Layer layer, const __grid_constant__ Side ups,
                           const __grid_constant__ Activation activation) {
  const Side& in = layer.side;
  const DType dtype = in.rows.dtype;
  __builtin_assume(dtype != DType::f32 && ups.rows.dtype == dtype);
  const int column = own_column(layer.width);
  const std::int64_t first_row = std::int64_t{blockIdx.x} * kRowsAtOnce;
  await_rows(in, column);
  RawVec8 raw[kRowsAtOnce][2];
#pragma unroll
  for (int i = 0; i < 2 * kRowsAtOnce; ++i)
    raw[i / 2][i % 2] = load_input(i % 2 == 0 ? in : ups, first_row + i / 2, column);
  const Vec8 scales = load_scales(in, column);
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const std::int64_t row = first_row + i;
    Vec8 activated = activate_together(activation, widen(raw[i][0], dtype), widen(raw[i][1], dtype));
    if (column + kVecSize > in.rows.columns) {
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) activated[j] = column + j < in.rows.columns ? activated[j] : 0.0F;
    }
    const uint4 vec = transform_input<InputLayout::sorted_rows>(in, narrowed(activated, dtype), scales);
    if (row < in.rows.rows && !is_repeat(layer.width))
      *reinterpret_cast<uint4*>(layer.buffers.input +
                                input_place<InputLayout::sorted_rows>(row, column, layer.width)) = vec;
  }
}

// Waits for the block's row, and gives a vector of its output.
__device__ __forceinline__ Vec8 transformed_sums(const Layer& layer, int column, int segments) {
  const Side& out = layer.side;
  const int columns = layer.width;
  const float* partials = layer.buffers.partials;
  const std::int64_t segment_size = out.rows.rows * columns;
  const float* source = partials + std::int64_t{blockIdx.x} * columns + partial_place(column);
  RawVec8 sums[kMaxSegments];
  Vec8 totals[1] = {filled_vec(-0.0F)};
  const auto load_sums = [&](int first) {
#pragma unroll
    for (int i = 0; i < kMaxSegments; ++i) {
      const float* row = source + min(first + i, segments - 1) * segment_size;
      const uint4 low = __ldcg(reinterpret_cast<const uint4*>(row));
      const uint4 high = __ldcg(reinterpret_cast<const uint4*>(row + partial_place(4)));
      sums[i] = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
  };
  const auto add_sums = [&](int first) {
#pragma unroll
    for (int i = 0; i < kMaxSegments * kVecSize; ++i) {
      if (first + i / kVecSize < segments)
        totals[0][i % kVecSize] += float_from_bits(sums[i / kVecSize].words[i % kVecSize]);
    }
  };
  await_rows(out, column);
  // The sums' loads start first, so that they and the scales' take one trip to L2 between them.
  load_sums(0);
  const OutputColumns<1> own(out, column);
  add_sums(0);
  // Only a measurement asks for more segments than the order has.
#pragma unroll 1
  for (int first = kMaxSegments; first < segments; first += kMaxSegments) {
    load_sums(first);
    add_sums(first);
  }
  own.transform(out, totals);
  return totals[0];
}

template <bool Adds>
__global__ void __maxnreg__(kRegisters)
    transform_outputs(const __grid_constant__ Layers layers, int segments) {
  const Layer& layer = layers.of[blockIdx.z];
  if (static_cast<int>(blockIdx.y) * kThreads * kVecSize >= layer.width) return;  // Another layer is wider.
  const int column = own_column(layer.width);
  const Matrix& out = layer.side.rows;
  std::byte* row = ptx::hoisted(out.row(blockIdx.x));
  const int width = is_repeat(layer.width) ? 0 : static_cast<int>(out.columns);
  const Vec8 values = transformed_sums(layer, column, segments);
  if constexpr (Adds) {
    if (width > 0)
      store_sum(layer.side, blockIdx.x, column, load_earlier(layer.side, blockIdx.x, column), values);
    return;
  }
  layer.side.in_vecs ? store_vec<true>(row, out.dtype, column, width, values)
                     : store_vec<false>(row, out.dtype, column, width, values);
}

// A block takes 128 columns of gate and of up in each warp. Its threads then activate four each.
__global__ void __maxnreg__(kRegisters)
    transform_and_activate(const __grid_constant__ Layers layers, int segments, Activation activation) {
  constexpr int kEach = kVecSize / 2;
  const bool is_up = threadIdx.x / kBlockLanes % 2 == 1;
  const auto column = static_cast<int>((blockIdx.y * kThreads + threadIdx.x) / kWarpLanes * kHadamardSize +
                                       threadIdx.x % kBlockLanes * kVecSize);
  if (column >= layers.of[0].width) return ptx::wait_for_prior_kernels();
  const Matrix& out = layers.of[0].side.rows;
  std::byte* row = ptx::hoisted(out.row(blockIdx.x));
  const Vec8 own =
      widen(narrowed(transformed_sums(layers.of[is_up ? 1 : 0], column, segments), out.dtype), out.dtype);
  float results[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float other = __shfl_xor_sync(kAllLanes, is_up ? own[i] : own[kEach + i], kBlockLanes);
    results[i] = activate(activation, is_up ? other : own[i], is_up ? own[kEach + i] : other);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int at = column + (is_up ? kEach : 0) + i;
    if (at < out.columns) store_float(row, out.dtype, at, results[i]);
  }
}

Layers outputs_of(Jobs jobs) {
  Layers layers{};
  std::ranges::transform(jobs, layers.of, [](const Job& job) {
    return Layer{job.problem.out, job.problem.weights.columns(), job.buffers};
  });
  return layers;
}

Grid grid_over(int rows, int width, Jobs jobs) {
  return {dim3(rows, ceil_div(width, kThreads * kVecSize), jobs.size()), kThreads};
}

}  // namespace

void launch_input_transform(Jobs jobs, InputLayout layout, int tile_rows, Stream stream) {
  const int rows = jobs.front().problem.rows();
  const int depth = jobs.front().problem.weights.depth();
  Layers layers{};
  std::ranges::transform(jobs, layers.of, [&](const Job& job) {
    return Layer{job.problem.in, depth, job.buffers};
  });
  if (const Problem& first = jobs.front().problem; first.up.data != nullptr) {
    const Grid grid = grid_over(ceil_div(rows, kRowsAtOnce), depth, jobs);
    const Side ups{.rows = first.up, .in_vecs = first.in.in_vecs};
    return launch_kernel<activate_and_transform>(grid, stream, layers.of[0], ups, first.activation);
  }
  if (layout == InputLayout::fragments)
    return launch_kernel<transform_inputs<InputLayout::fragments, 1>>(grid_over(rows, depth, jobs), stream,
                                                                      layers);
  if (tile_rows <= 64)
    return launch_kernel<transform_inputs<InputLayout::sorted_rows, 1>>(grid_over(rows, depth, jobs), stream,
                                                                        layers);
  launch_kernel<transform_inputs<InputLayout::sorted_rows, kRowsAtOnce>>(
      grid_over(ceil_div(rows, kRowsAtOnce), depth, jobs), stream, layers);
}

void launch_activating_transform(Jobs jobs, const Activation& activation, Stream stream) {
  const Problem& gate = jobs.front().problem;
  launch_kernel<transform_and_activate>(grid_over(gate.rows(), 2 * gate.weights.columns(), jobs.first(1)),
                                        stream, outputs_of(jobs), gate.segments.count, activation);
}

void launch_output_transform(Jobs jobs, Stream stream) {
  const Problem& first = jobs.front().problem;
  const Layers layers = outputs_of(jobs);
  const int widest = std::ranges::max(layers.of, {}, &Layer::width).width;
  const Grid grid = grid_over(first.rows(), widest, jobs);
  first.out.adds ? launch_kernel<transform_outputs<true>>(grid, stream, layers, first.segments.count)
                 : launch_kernel<transform_outputs<false>>(grid, stream, layers, first.segments.count);
}

}  // namespace samebits::exl3
