// FC1 on the grouped kernel, which gathers its rows from the tokens', with the activation and FC2's quantizer
// as its epilogue, so that no f32 sum reaches memory. A tile is 128 rows by the same 128 columns of gate and
// of up: one group of the quantizer.
//
// Warps, shared memory and barriers are those of gemm/grouped/kernels/kernel.cuh. A stage has the weights of
// gate, those of up, and the rows. Each warpgroup takes 64 rows through both.
#include "ops/gemm/grouped/kernels/kernel.cuh"
#include "ops/moe/stacked/kernels/activating_product.hpp"
#include "ops/rowwise/activation/kernels/activate.cuh"
#include "ops/rowwise/quantize/kernels/quantize.cuh"

namespace samebits::moe {
namespace {

constexpr int kColumns = kFp8Block;
constexpr int kStripRows = 16;
using Sums = ptx::Fragment<kColumns>;

// It has the registers of the tallest tile, whose second band is now the second projection.
template <class Input>
struct PairTile : grouped::Tile<Input, grouped::kTallTile.max_rows, kColumns> {
  static constexpr bool kGathers = true;
  static constexpr int kProjections = 2;
  static constexpr int kBandStride = 0;
};

struct Params {
  grouped::Params product;
  Activation activation;
  PackedOperand target;
};

// Element i of a fragment lies in the thread's row i / 2 % 2, and in this column of the tile.
__device__ __forceinline__ int column_of(int i) {
  return i / 4 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2;
}

// Of both of the thread's rows, or of its first.
template <int Rows>
__device__ __forceinline__ void activate_in_place(const Activation& activation, Sums& gate, const Sums& up) {
  const auto element = [](int i) { return Rows == 2 ? i : i / 2 * 4 + i % 2; };
#pragma unroll
  for (int first = 0; first < Sums::kSize / 2 * Rows; first += kVecSize) {
    Vec8 gates;
    Vec8 ups;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      gates[i] = gate.values[element(first + i)];
      ups[i] = up.values[element(first + i)];
    }
    gates = activate_together(activation, gates, ups);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) gate.values[element(first + i)] = gates[i];
  }
}

// The bytes change hands in the warp's staging memory, so that each lane stores 16 of a row. Those past the
// last column fall in the operand's padding.
__device__ __forceinline__ void store_quantized_strip(const Params& all, const gemm::Strip& strip, Sums& gate,
                                                      Sums& up, std::byte* staging) {
  const PackedOperand& target = all.target;
  constexpr int kChunks = kColumns / sizeof(uint4);
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const auto chunk_at = [&](int row, int chunk) {
    return staging + row * kColumns + (chunk ^ row % kChunks) * sizeof(uint4);
  };
  // A thread's second row takes the place of its first: twice this code would not fit the instruction cache.
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    activate_in_place<1>(all.activation, gate, up);
    float* values = gate.values;
    if (const int width = static_cast<int>(target.values.columns) - strip.column; width < kColumns) {
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i)
        values[i] = column_of(i) < width || i / 2 % 2 == 1 ? values[i] : 0.0F;
    }
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4)
      largest = max(largest, max(magnitude_bits(values[i]), magnitude_bits(values[i + 1])));
    const float scale = fp8_scale(GroupLane<4, true>::largest_in_group(largest), target.ue8m0);
    const float reciprocal = 1.0F / scale;
    if (lane % 4 == 0 && row < strip.rows)
      target.scale.row<float>(strip.row + row)[strip.column / kColumns] = scale;
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4) {
      *reinterpret_cast<std::uint16_t*>(chunk_at(row, i / 8) + column_of(i % 8)) =
          narrow_fp8_pair(corrected_quotient(values[i], scale, reciprocal),
                          corrected_quotient(values[i + 1], scale, reciprocal));
    }
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      gate.values[i] = gate.values[i | 2];
      up.values[i] = up.values[i | 2];
    }
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kStripRows; first += kWarpLanes / kChunks) {
    const int row = first + lane / kChunks;
    if (row < strip.rows) {
      reinterpret_cast<uint4*>(target.values.row(strip.row + row) + strip.column)[lane % kChunks] =
          *reinterpret_cast<const uint4*>(chunk_at(row, lane % kChunks));
    }
  }
  __syncwarp();
}

template <class Input>
__global__ void __launch_bounds__(PairTile<Input>::kThreads, 1)
    activating_product(const __grid_constant__ Params all) {
  using Tile = PairTile<Input>;
  static_assert(Tile::kStagedColumns * 2 == kColumns, "a warp stages its strip in FP8 at once");
  const grouped::Params& p = all.product;
  grouped::run_block<Tile>(
      p, [&](std::byte* shared, ptx::StageBarriers* barriers, grouped::TileQueue& queue, int warp) {
        gemm::Multiplier<Tile> multiplier(p, shared, barriers, warp);
        std::byte* staging = shared + p.staging_offset + warp * kStripRows * Tile::kStagedColumns * 2;
        ptx::wait_for_prior_kernels();
        if (blockIdx.x == 0 && threadIdx.x == 0) *all.target.claimed = 0;
        queue.for_each<true>([&](const grouped::GroupTile& tile, int rows) {
          if (rows <= warp / 4 * ptx::kWgmmaRows) return multiplier.skip();
          Sums sums[Tile::kProjections];
          multiplier.multiply(sums);
          const gemm::Strip strip{tile.row + warp * kStripRows, tile.column, rows - warp * kStripRows};
          if (strip.rows <= 0) return;
#pragma unroll
          for (int i = 0; i < Tile::kProjections; ++i) {
            const Matrix bias = p.projections[i].bias[tile.group];
            if (bias.data != nullptr)
              gemm::add_bias({all.target.values, bias.data, bias.dtype}, strip, sums[i]);
          }
          if constexpr (!Tile::kScaled) activate_in_place<2>(all.activation, sums[0], sums[1]);
          if constexpr (Tile::kScaled) {
            store_quantized_strip(all, strip, sums[0], sums[1], staging);
          } else if (p.staged && strip.rows >= kStripRows) {
            gemm::store_staged<Input, grouped::FirstBand<Tile>>(p, strip, sums, staging);
          } else {
            gemm::store_from_registers<Input>(all.target.values, strip, sums[0]);
          }
        });
        ptx::wait_for_store_reads();
      });
}

}  // namespace

void launch_activating_product(const grouped::Product& product, const Activation& activation,
                               const PackedOperand& target, const Launch& launch) {
  const grouped::GroupedLaunch plan = grouped::plan_product(product, kActivatingSchedule, usable_sms(launch));
  const auto launch_as = [&]<class Input>(Input) {
    launch_kernel<activating_product<Input>>({plan.blocks, PairTile<Input>::kThreads, plan.shared_bytes},
                                             launch.stream, Params{plan.params, activation, target});
  };
  if (product.a.dtype == DType::e4m3) return launch_as(E4m3{});
  product.a.dtype == DType::bf16 ? launch_as(Bf16{}) : launch_as(F16{});
}

}  // namespace samebits::moe
