// The kernel of HeadGemm, on mma.sync. A block takes 64 rows by 64 columns of one head, and each of its four
// warps 16 of those columns. All threads copy k-blocks of both operands through a ring of stages.
#include "core/launch.cuh"
#include "ops/gemm/heads/op.hpp"
#include "ops/rowwise/rows.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits {
namespace {

constexpr int kThreads = 128;
constexpr int kTile = 64;   // Rows, columns, and values in a k-block.
constexpr int kChunks = 8;  // Of 16 bytes, in a row of a k-block.
constexpr int kStages = 4;
constexpr int kRowTiles = kTile / 16;

struct Operands {
  HeadRows a;
  HeadRows b;  // Its tokens are the heads.
  HeadRows out;
  int rows;
  int columns;
  int depth;
};

// Chunks are permuted within each row, so that the eight rows of a matrix lie in different banks.
struct KBlock {
  uint4 chunks[kTile][kChunks];

  [[nodiscard]] __device__ uint4* at(int row, int chunk) { return &chunks[row][chunk ^ (row % kChunks)]; }

  // What lies past `rows` or `depth` becomes zero.
  __device__ __forceinline__ void fetch(const std::byte* start, std::int64_t row_bytes, int rows, int first,
                                        int depth) {
    const int chunk = static_cast<int>(threadIdx.x) % kChunks;
    const int column = first + chunk * 8;
#pragma unroll
    for (int first_row = 0; first_row < kTile; first_row += kThreads / kChunks) {
      const int row = first_row + static_cast<int>(threadIdx.x) / kChunks;
      const bool exists = row < rows && column < depth;
      ptx::copy_16_async(at(row, chunk), exists ? start + row * row_bytes + column * std::int64_t{2} : start,
                         exists ? 16 : 0);
    }
  }
};

struct Stage {
  KBlock a;
  KBlock b;
};

using Sums = float[kRowTiles][2][4];

template <class Half>
__device__ __forceinline__ void multiply(Stage& stage, int rows, Sums& sums) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const int first_column = static_cast<int>(threadIdx.x) / 32 * 16;
#pragma unroll
  for (int step = 0; step < kChunks / 2; ++step) {
    const ptx::Matrices b =
        ptx::load_matrices(stage.b.at(first_column + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (tile * 16 >= rows) break;
      const ptx::Matrices a = ptx::load_matrices(stage.a.at(tile * 16 + lane % 16, 2 * step + lane / 16));
      ptx::mma_16x8x16<Half>(sums[tile][0], a, b.pairs[0], b.pairs[1]);
      ptx::mma_16x8x16<Half>(sums[tile][1], a, b.pairs[2], b.pairs[3]);
    }
  }
}

// The grid is [tiles of rows, tiles of columns, heads].
template <class Half>
__global__ void __launch_bounds__(kThreads) multiply_heads(const __grid_constant__ Operands op) {
  extern __shared__ __align__(128) std::byte head_gemm_memory[];
  auto* stages = reinterpret_cast<Stage*>(head_gemm_memory);
  const int first_row = static_cast<int>(blockIdx.x) * kTile;
  const int first_column = static_cast<int>(blockIdx.y) * kTile;
  const auto head = static_cast<int>(blockIdx.z);
  const int k_blocks = ceil_div(op.depth, kTile);
  const auto fetch = [&](int block) {
    if (block < k_blocks) {
      Stage& stage = stages[block % kStages];
      stage.a.fetch(op.a.row(first_row, head), op.a.token_bytes, op.rows - first_row, block * kTile,
                    op.depth);
      stage.b.fetch(op.b.row(head, first_column), op.b.head_bytes, op.columns - first_column, block * kTile,
                    op.depth);
    }
    ptx::commit_copies();
  };

  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  Sums sums = {};
#pragma unroll 1
  for (int block = 1 - kStages; block < k_blocks; ++block) {
    if (block >= 0) {
      ptx::wait_for_copy_groups<kStages - 2>();
      __syncthreads();  // It also frees the stage of the k-block before.
    }
    fetch(block + kStages - 1);
    if (block >= 0) multiply<Half>(stages[block % kStages], op.rows - first_row, sums);
  }

  const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll
  for (int i = 0; i < kRowTiles * 4; ++i) {
    const int row = first_row + i / 4 * 16 + i % 2 * 8 + lane / 4;
    const int column = first_column + static_cast<int>(threadIdx.x) / 32 * 16 + i / 2 % 2 * 8 + lane % 4 * 2;
    if (row >= op.rows || column >= op.columns) continue;
    const float* pair = &sums[i / 4][i / 2 % 2][i % 2 * 2];
    if (op.out.dtype == DType::f32) {
      reinterpret_cast<float2*>(op.out.row(row, head))[column / 2] = {narrow<float>(pair[0]),
                                                                      narrow<float>(pair[1])};
    } else {
      reinterpret_cast<std::uint32_t*>(op.out.row(row, head))[column / 2] =
          narrow_pair<Half>(pair[0], pair[1]);
    }
  }
}

void launch_tiles(const HeadGemm& op, const Launch& launch) {
  const Operands operands{as_head_rows(op.a),
                          as_head_rows(op.b),
                          as_head_rows(op.out),
                          static_cast<int>(op.a.shape[0]),
                          static_cast<int>(op.b.shape[1]),
                          static_cast<int>(op.b.shape[2])};
  const Grid grid{dim3(ceil_div(operands.rows, kTile), ceil_div(operands.columns, kTile), op.b.shape[0]),
                  dim3(kThreads), kStages * sizeof(Stage)};
  if (op.a.dtype == DType::bf16) {
    launch_kernel<multiply_heads<Bf16>>(grid, launch.stream, operands);
  } else {
    launch_kernel<multiply_heads<F16>>(grid, launch.stream, operands);
  }
}

}  // namespace

std::span<const Variant<HeadGemm>> head_gemm_variants() {
  static constexpr Variant<HeadGemm> kVariants[] = {
      {"mma_64x64", launch_tiles},
      {"tile_64x64", launch_head_tiles<64>, fits_head_tiles, nullptr, Sets::hopper},
      {"tile_128x128", launch_head_tiles<128>, fits_head_tiles, nullptr, Sets::hopper}};
  return kVariants;
}

// The larger tile, once there is one for each SM and the rows fill more than half of it.
std::string_view choose_head_gemm(const HeadGemm& op) {
  const std::int64_t tiles =
      ceil_div(op.a.shape[0], 2 * kTile) * ceil_div(op.b.shape[1], 2 * kTile) * op.b.shape[0];
  return op.a.shape[0] > kTile && tiles >= gpu_info(op.a.device.index).sm_count ? "tile_128x128"
                                                                                : "tile_64x64";
}

}  // namespace samebits
