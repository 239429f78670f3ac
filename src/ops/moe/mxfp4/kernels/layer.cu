// Mxfp4Moe on a GPU: the stacked layers' packing, gather, activation and combine, around this product.
//
// A block multiplies up to 64 of one expert's rows by 64 of its outputs, on mma.sync. Each warp decodes its
// 16 outputs in registers, as the left operand. There is no shared memory, and no barrier.
#include "core/launch.cuh"
#include "ops/moe/mxfp4/op.hpp"
#include "ops/moe/stacked/kernels/operands.hpp"
#include "ops/rowwise/kernels/widen_codes.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits::mxfp4 {
namespace {

constexpr int kThreads = 128;
constexpr int kWarpOutputs = 16;
constexpr int kBlockOutputs = kThreads / kWarpLanes * kWarpOutputs;
constexpr int kRowTiles = 8;  // Of 8 rows.
constexpr int kBlockRows = 8 * kRowTiles;

struct Projection {
  Projection(const Mxfp4Weights& weights, const Matrix& sums)
      : codes(gemm::as_stack(weights.codes)), scales(gemm::as_stack(weights.scales)), out(sums) {}

  gemm::Stack codes;
  gemm::Stack scales;
  Matrix out;
};

struct Product {
  Matrix x;
  Projection projections[2];
  const moe::RowBlock* blocks;
  const int* block_count;
};

// One output's weights of one scale: a lane's two pairs of the first step, and then those of the second.
template <class Half>
__device__ __forceinline__ uint4 decode(uint4 codes, E8m0 scale) {
  const unsigned own_bytes = 0x40 + threadIdx.x % 4 * 0x11;
  const std::uint32_t own =
      __byte_perm(__byte_perm(codes.x, codes.y, own_bytes), __byte_perm(codes.z, codes.w, own_bytes), 0x5410);
  return widen_fp8<Half>(e2m1_as_e4m3(own), widen(scale));
}

// The grid is [blocks of rows, tiles of outputs, projections].
template <class Half>
__global__ void __launch_bounds__(kThreads) multiply_mxfp4(const __grid_constant__ Product product) {
  ptx::wait_for_prior_kernels();
  ptx::allow_next_kernel();
  const Projection& projection = product.projections[blockIdx.z];
  const int lane = static_cast<int>(threadIdx.x) % kWarpLanes;
  const int output = static_cast<int>(blockIdx.y) * kBlockOutputs +
                     static_cast<int>(threadIdx.x) / kWarpLanes * kWarpOutputs + lane / 4;
  if (static_cast<int>(blockIdx.x) >= *product.block_count || output >= projection.out.columns) return;
  const moe::RowBlock block = product.blocks[blockIdx.x];
  const Matrix codes = projection.codes[block.group];
  const Matrix scales = projection.scales[block.group];

  float sums[kRowTiles][4] = {};
#pragma unroll 2
  for (int k = 0; k < static_cast<int>(scales.columns); ++k) {
    const uint4 upper = decode<Half>(codes.row<const uint4>(output)[k], scales.row<const E8m0>(output)[k]);
    const uint4 lower =
        decode<Half>(codes.row<const uint4>(output + 8)[k], scales.row<const E8m0>(output + 8)[k]);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (tile * 8 >= block.rows) break;
      // Places past the last row repeat it. Their sums are dropped.
      const int row = block.first_row + min(tile * 8 + lane / 4, block.rows - 1);
      const std::uint32_t* pairs = product.x.row<const std::uint32_t>(row) + k * (kMxfp4Block / 2) + lane % 4;
      ptx::mma_16x8x16<Half>(sums[tile], {{upper.x, lower.x, upper.y, lower.y}}, pairs[0], pairs[4]);
      ptx::mma_16x8x16<Half>(sums[tile], {{upper.z, lower.z, upper.w, lower.w}}, pairs[8], pairs[12]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRowTiles * 4; ++i) {
    const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < block.rows)
      projection.out.row<float>(block.first_row + row)[output + i / 2 % 2 * 8] =
          narrow<float>(sums[i / 4][i % 4]);
  }
}

// The second product's operand and sums take the place of the first's.
class Buffers {
 public:
  Buffers(WorkspaceCursor& workspace, const Mxfp4Moe& op, const moe::Call& call)
      : rows_(call.routes()), dtype_(op.tokens.x.dtype) {
    const moe::Sizes sizes = sizes_of(op);
    values_ = workspace.take<std::byte>(rows_ * std::max(sizes.hidden, sizes.intermediate) * 2);
    sums_ = workspace.take<std::byte>(rows_ * std::max(sizes.hidden, 2 * sizes.intermediate) * 4);
    unused_claims_ = workspace.take<int>(1);
  }

  [[nodiscard]] moe::PackedOperand operand(std::int64_t width) const {
    return {{values_, rows_, width, width * 2, dtype_}, {}, false, unused_claims_};
  }
  [[nodiscard]] Matrix sums(std::int64_t width, int index = 0) const {
    return {sums_ + index * rows_ * width * 4, rows_, width, width * 4};
  }

 private:
  std::int64_t rows_;
  DType dtype_;
  std::byte* values_;
  std::byte* sums_;
  int* unused_claims_;
};

void launch_part(const Mxfp4Moe& op, const moe::Call& call, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace.data());
  const moe::Packing packing = moe::Packing::in(workspace, call, kBlockRows);
  const Buffers buffers(workspace, op, call);
  const auto multiply = [&](const moe::PackedOperand& x, const Projection& first, const Projection& second,
                            int count) {
    const Grid grid{
        dim3(moe::Packing::max_blocks(call, kBlockRows), ceil_div(first.out.columns, kBlockOutputs), count),
        dim3(kThreads)};
    const Product product{x.values, {first, second}, packing.blocks, packing.block_count};
    if (x.values.dtype == DType::bf16)
      return launch_kernel<multiply_mxfp4<Bf16>>(grid, launch.stream, product);
    launch_kernel<multiply_mxfp4<F16>>(grid, launch.stream, product);
  };
  const moe::Sizes sizes = sizes_of(op);
  const moe::PackedOperand x = buffers.operand(sizes.hidden);
  const moe::PackedOperand activated = buffers.operand(sizes.intermediate);
  const Projection gate(op.gate, buffers.sums(sizes.intermediate, 0));
  const Projection up(op.up, buffers.sums(sizes.intermediate, 1));
  const Projection down(op.down, buffers.sums(sizes.hidden));

  moe::launch_packing(call, packing, launch.stream);
  moe::launch_gather(call, packing, x, gate.codes, launch.stream);
  multiply(x, gate, up, 2);
  moe::launch_activation(call, packing, gate.out, up.out, activated, launch.stream);
  multiply(activated, down, down, 1);
  moe::launch_combine(call, packing, down.out, launch.stream);
}

void launch_layer(const Mxfp4Moe& op, const Launch& launch) {
  moe::call_of(op.tokens, sizes_of(op)).for_each_part([&](const moe::Call& part) {
    launch_part(op, part, launch);
  });
}

std::size_t workspace_bytes(const Mxfp4Moe& op) {
  const moe::Call call = moe::call_of(op.tokens, sizes_of(op));
  WorkspaceCursor workspace;
  moe::Packing::in(workspace, call, kBlockRows);
  const Buffers buffers(workspace, op, call);
  return workspace.bytes();
}

}  // namespace

std::span<const Variant<Mxfp4Moe>> kernels() {
  static constexpr Variant<Mxfp4Moe> kVariant{"mma_64x64", launch_layer, nullptr, workspace_bytes};
  return {&kVariant, 1};
}

}  // namespace samebits::mxfp4
