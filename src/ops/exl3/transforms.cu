// The kernels before and after the product.
#include "core/launch.cuh"
#include "ops/exl3/hadamard.cuh"
#include "ops/exl3/stages.hpp"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

namespace samebits::exl3 {
namespace {

constexpr int kThreads = 128;
constexpr int kFewRows = 16;

// Threads past K stay, for their warp's shuffles, and repeat the last block.
__device__ __forceinline__ int own_column(int width) {
  const int column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kOctet;
  return column < width ? column : width - kHadamardSize + column % kHadamardSize;
}

__device__ __forceinline__ bool is_repeat(int width) {
  return static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kOctet >= width;
}

// Calls body(true) once the rows are ready. With few rows this kernel is all latency, much of it from
// fetching its own code, so it first rehearses with body(false), which touches no rows. With many, the next
// kernel is not let in early, since it would crowd onto the few SMs that are free.
template <class Body>
__device__ __forceinline__ void with_rows(const Side& side, int column, const Body& body) {
  const bool few = side.rows.rows <= kFewRows;
  if (few) ptx::allow_next_kernel();
  ptx::prefetch_line(side.scales + column);
#pragma unroll 1
  for (int real = few && side.rehearse ? 0 : 1; real < 2; ++real) {
    if (real == 1) {
      ptx::wait_for_prior_kernels();
      ptx::allow_next_kernel();
    }
    body(real == 1);
  }
}

template <InputLayout Layout, int Rows>
__global__ void __launch_bounds__(kThreads)
    transform_inputs(const __grid_constant__ Side in, int depth, F16* target) {
  const int column = own_column(depth);
  with_rows(in, column, [&](bool real) {
    const std::int64_t first_row = real ? std::int64_t{blockIdx.x} * Rows : in.rows.rows;
    RawOctet raw[Rows];
#pragma unroll
    for (int i = 0; i < Rows; ++i) raw[i] = load_input(in, first_row + i, column);
    const Octet scales = load_scales(in, column);
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      const std::int64_t row = first_row + i;
      const uint4 octet = transform_input<Layout>(in, raw[i], scales);
      if (row < in.rows.rows && !is_repeat(depth))
        *reinterpret_cast<uint4*>(target + input_place<Layout>(row, column, depth)) = octet;
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    transform_outputs(const __grid_constant__ Side out, int columns, int segments, const float* partials) {
  const int column = own_column(columns);
  const std::int64_t segment_size = out.rows.rows * columns;
  const float* source = partials + std::int64_t{blockIdx.x} * columns;
  with_rows(out, column, [&](bool real) {
    const OutputColumns<1> own(out, column);
    Octet totals[1] = {filled_octet(-0.0F)};
    // The loop runs once, unless a measurement asks for more segments than the order has.
#pragma unroll 1
    for (int first = 0; first < segments; first += kMaxSegments) {
      RawOctet sums[kMaxSegments];
#pragma unroll
      for (int i = 0; i < kMaxSegments; ++i) {
        sums[i] = load_raw<true>(source + (first + i) * segment_size, DType::f32, column,
                                 real && first + i < segments ? columns : 0);
      }
#pragma unroll
      for (int i = 0; i < kMaxSegments * kOctet; ++i) {
        if (first + i / kOctet < segments)
          totals[0][i % kOctet] += float_from_bits(sums[i / kOctet].words[i % kOctet]);
      }
    }
    own.finish(out, real && !is_repeat(columns) ? blockIdx.x : out.rows.rows, totals);
  });
}

Grid grid_over(int rows, int width) { return {dim3(rows, ceil_div(width, kThreads * kOctet)), kThreads}; }

}  // namespace

void launch_input_transform(const Problem& problem, InputLayout layout, const Buffers& buffers,
                            Stream stream) {
  const int depth = problem.weights.depth();
  if (layout == InputLayout::fragments) {
    return launch_kernel<transform_inputs<InputLayout::fragments, 1>>(
        grid_over(problem.rows(), depth), stream, problem.in, depth, buffers.input);
  }
  constexpr int kRows = 2;  // For each thread, to keep enough loads in flight.
  launch_kernel<transform_inputs<InputLayout::sorted_rows, kRows>>(
      grid_over(ceil_div(problem.rows(), kRows), depth), stream, problem.in, depth, buffers.input);
}

void launch_output_transform(const Problem& problem, const Buffers& buffers, Stream stream) {
  const int columns = problem.weights.columns();
  launch_kernel<transform_outputs>(grid_over(problem.rows(), columns), stream, problem.out, columns,
                                   problem.segments.count, buffers.partials);
}

}  // namespace samebits::exl3
