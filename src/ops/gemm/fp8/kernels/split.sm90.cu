// The FP8 GEMM for few rows; docs/kernel-walk.md derives it. The weights are wgmma's 64-row operand, and K is
// split over the blocks of a cluster, so that even a narrow matrix keeps many SMs loading.
//
// The split leaves the order alone. K blocks' partial sums do not depend on each other; only the fma chain
// over them is ordered. So each block multiplies its range of K and sends every partial sum to the block that
// owns that output, which then runs the whole chain.
//
//   block 0: K blocks 0..7  --+-->  block 0: the chains of weight rows 0..7
//   block 1: K blocks 8..15 --+-->  block 1: the chains of weight rows 8..15
//
// Shared memory: [its weights] [its activations] [the partial sums that it owns] [all K's scales] [barriers]
// [whether the kernel before has ended].
// Barriers, each used once: the cluster's, so that no block sends to one that is not ready; `weights_landed`
// and `partials_landed`, which count bytes; and a __syncthreads() for the activations and scales.
#include <cuda.h>

#include "core/launch.cuh"
#include "core/pacer.cuh"
#include "core/tensor_map.cuh"
#include "ops/gemm/fp8/kernels/split.hpp"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/registers.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::fp8 {
namespace {

using gemm::kKBlockBytes;

struct SplitParams {
  CUtensorMap weights;
  gemm::Problem problem;
  SplitLayout layout;
  Pace pace;
};

// One thread block: 64 weight rows, up to Tokens rows of a, and one range of K.
template <int Tokens>
class SplitBlock {
  static_assert(Tokens % 8 == 0 && Tokens * 8 <= ptx::kWarpgroupThreads, "eight threads fetch each token");
  static_assert(kSplitColumns == ptx::kWgmmaRows, "the weights are one wgmma's rows");
  static_assert(kFp8Block % kSplitColumns == 0, "a block's weight rows must share their scales");
  static_assert(kSplitGroup * sizeof(float) == sizeof(float4), "a group's sums travel in one store");

 public:
  __device__ __forceinline__ SplitBlock(const SplitParams& p, std::byte* shared)
      : p_(p),
        layout_(p.layout),
        weights_(shared),
        activations_(shared + layout_.activation_offset),
        partials_(reinterpret_cast<float4*>(shared + layout_.partial_offset)),
        weight_scales_(reinterpret_cast<float*>(shared + layout_.scale_offset)),
        weights_landed_(reinterpret_cast<ptx::Barrier*>(shared + layout_.barrier_offset)),
        partials_landed_(weights_landed_ + 1) {}

  // Everything that does not depend on the kernel before. The weights are paced for as long as that runs.
  __device__ __forceinline__ void fetch_weights() {
    const int unpaced = p_.pace.step_ns == 0 ? blocks_ : 1;
    Pacer pacer(p_.pace, blockIdx.z * gridDim.x + blockIdx.x);
    if (thread_ < 32 && ptx::elect_one()) {
      weights_landed_->init(1);
      partials_landed_->init(1);
      ptx::publish_barriers();
      *has_waited() = 0;
      for (int block = 0; block < min(blocks_, unpaced); ++block) fetch_k_block(block);
      weights_landed_->arrive_expecting(blocks_ > 0 ? blocks_ * kWeightKBlockBytes : 0);
      partials_landed_->arrive_expecting(ceil_div(layout_.blocks, kSplitGroup) * outputs_ * sizeof(float4));
    }
    __syncwarp();
    ptx::cluster_arrive();
#pragma unroll 1
    for (int block = thread_; block < layout_.blocks; block += ptx::kWarpgroupThreads) {
      ptx::copy_word_async(weight_scales_ + block,
                           p_.problem.b_scale.row<float>(first_column_ / kFp8Block) + block);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = thread_ / 32 * 16 + half * 8 + thread_ % 32 / 4;
      const int owner = row >> layout_.log2_rows;
      const int slot =
          first_block_ / kSplitGroup * outputs_ + (own_token_ << layout_.log2_rows) + (row & row_mask_);
      targets_[half] = ptx::computed_once(ptx::cluster_address(partials_ + slot, owner));
      target_barriers_[half] = ptx::computed_once(ptx::cluster_address(partials_landed_, owner));
    }
    ptx::cluster_wait();
    if (thread_ < 32 && ptx::elect_one()) {
      pacer.await_step(has_waited());
#pragma unroll 1
      for (int block = unpaced; block < blocks_; ++block) {
        pacer.await_step(has_waited());
        fetch_k_block(block);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void wait_for_activations() const {
    ptx::wait_for_prior_kernels();
    if (thread_ == 32) *has_waited() = 1;
  }

  // Eight threads fetch one token's 128 bytes of a block, into the swizzle that wgmma expects.
  __device__ __forceinline__ void fetch_activations() const {
    constexpr int kBlocksAtOnce = ptx::kWarpgroupThreads / 8 / Tokens;
    const int token = thread_ / 8 % Tokens;
    if (token >= tokens_) return;
    const std::byte* row = p_.problem.a.row(first_token_ + token);
    const int depth = static_cast<int>(p_.problem.a.columns);
#pragma unroll 4
    for (int block = thread_ / 8 / Tokens; block < blocks_; block += kBlocksAtOnce) {
      const int k = (first_block_ + block) * kKBlockBytes + thread_ % 8 * 16;
      std::byte* target = activations_ + (block * Tokens + token) * kKBlockBytes + (thread_ ^ token) % 8 * 16;
      if (k < depth) {
        ptx::copy_16_async(target, row + k, min(16, depth - k));
      } else {
        *reinterpret_cast<float4*>(target) = {};
      }
    }
    const float* scales = p_.problem.a_scale.row<float>(first_token_ + token);
    const int step = p_.problem.a_scale.rows_aligned(16) ? 4 : 1;
#pragma unroll 1
    for (int block = (thread_ / 8 / Tokens * 8 + thread_ % 8) * step; block < layout_.blocks;
         block += 8 * kBlocksAtOnce * step) {
      if (step == 4) {
        ptx::copy_16_async(token_scales(token) + block, scales + block, min(4, layout_.blocks - block) * 4);
      } else {
        ptx::copy_word_async(token_scales(token) + block, scales + block);
      }
    }
  }

  // A last group may reach past K; what it multiplies there is never added.
  __device__ __forceinline__ void multiply_and_send() const {
    weights_landed_->wait(0);
    ptx::wait_for_all_copies();
    ptx::publish_to_async_readers();
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < blocks_; first += 2 * kSplitGroup) {
      Group even;
      start_group(even, first);
      if (first + kSplitGroup < blocks_) {
        Group odd;
        start_group(odd, first + kSplitGroup);
        ptx::wgmma_wait<1>();
        send_group(even, first);
        ptx::wgmma_wait<0>();
        send_group(odd, first + kSplitGroup);
      } else {
        ptx::wgmma_wait<0>();
        send_group(even, first);
      }
    }
  }

  // The ordered part: one thread runs each output's chain over all K blocks.
  __device__ __forceinline__ void add_and_store() const {
    const gemm::Output& out = p_.problem.out;
#pragma unroll 1
    for (int slot = thread_; slot < outputs_; slot += ptx::kWarpgroupThreads) {
      const int column = first_column_ + (rank_ << layout_.log2_rows) + (slot & row_mask_);
      const int token = slot >> layout_.log2_rows;
      const bool inside = column < out.matrix.columns;
      // Adding -0 changes nothing, not even a zero's sign.
      const float bias = inside && out.bias != nullptr ? load_float(out.bias, out.bias_dtype, column) : -0.0F;
      std::byte* row = out.matrix.row(first_token_ + token);
      const float earlier = inside && out.adds ? reinterpret_cast<const float*>(row)[column] : -0.0F;
      float sum = 0.0F;
      const auto add_group = [&](int group, int count) {
        const float4 a = reinterpret_cast<const float4*>(token_scales(token))[group];
        const float4 b = reinterpret_cast<const float4*>(weight_scales_)[group];
        const float4 blocks = partials_[group * outputs_ + slot];
        sum = fmaf(a.x * b.x, blocks.x, sum);
        if (count > 1) sum = fmaf(a.y * b.y, blocks.y, sum);
        if (count > 2) sum = fmaf(a.z * b.z, blocks.z, sum);
        if (count > 3) sum = fmaf(a.w * b.w, blocks.w, sum);
      };
      partials_landed_->wait(0);
      int group = 0;
#pragma unroll 1
      for (; (group + 4) * kSplitGroup <= layout_.blocks; group += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) add_group(group + i, kSplitGroup);
      }
#pragma unroll 1
      for (; group * kSplitGroup < layout_.blocks; ++group)
        add_group(group, layout_.blocks - group * kSplitGroup);
      if (inside) store_float(row, out.matrix.dtype, column, sum + bias + earlier);
    }
  }

 private:
  using Group = ptx::Fragment<Tokens>[kSplitGroup];

  [[nodiscard]] __device__ __forceinline__ float* token_scales(int token) const {
    return weight_scales_ + (1 + token) * layout_.scale_pitch;
  }

  [[nodiscard]] __device__ __forceinline__ volatile int* has_waited() const {
    return reinterpret_cast<volatile int*>(partials_landed_ + 1);
  }

  __device__ __forceinline__ void fetch_k_block(int block) const {
    ptx::load_box(weights_ + block * kWeightKBlockBytes, p_.weights,
                  {(first_block_ + block) * kKBlockBytes, first_column_, 0}, *weights_landed_,
                  ptx::Eviction::first);
  }

  __device__ __forceinline__ void start_group(Group& sums, int first) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSplitGroup; ++i) {
      ptx::wgmma_k_block<E4m3>(sums[i],
                               ptx::SwizzledRows::at(weights_).skip_rows((first + i) * kSplitColumns),
                               ptx::SwizzledRows::at(activations_).skip_rows((first + i) * Tokens), false);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void send_group(Group& sums, int first) const {
#pragma unroll
    for (int i = 0; i < kSplitGroup; ++i) sums[i].pin();
#pragma unroll
    for (int own = 0; own < Tokens / 4; ++own) {
      const int token = own / 2 * 8 + own % 2;  // From own_token_.
      if (own_token_ + token >= tokens_) continue;
      const int slot = first / kSplitGroup * outputs_ + (token << layout_.log2_rows);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = own / 2 * 4 + half * 2 + own % 2;
        ptx::send_to_block(targets_[half] + slot * sizeof(float4),
                           {sums[0].values[i], sums[1].values[i], sums[2].values[i], sums[3].values[i]},
                           target_barriers_[half]);
      }
    }
  }

  const SplitParams& p_;
  const SplitLayout& layout_;
  std::byte* weights_;
  std::byte* activations_;
  float4* partials_;  // By group of K blocks, token and owned weight row.
  float* weight_scales_;
  ptx::Barrier* weights_landed_;
  ptx::Barrier* partials_landed_;

  int thread_ = static_cast<int>(threadIdx.x);
  int rank_ = static_cast<int>(blockIdx.x);
  int first_column_ = static_cast<int>(blockIdx.z) * kSplitColumns;
  int first_token_ = static_cast<int>(blockIdx.y) * kSplitTokens;
  int tokens_ = min(kSplitTokens, static_cast<int>(p_.problem.a.rows) - first_token_);
  int own_token_ = thread_ % 4 * 2;  // The first whose sums wgmma gives this thread.
  int first_block_ = rank_ * layout_.own_blocks;
  int blocks_ =
      min(layout_.own_blocks, layout_.blocks - first_block_);  // Negative if K ends before this rank.
  int outputs_ = tokens_ << layout_.log2_rows;
  int row_mask_ = (1 << layout_.log2_rows) - 1;
  // Where the sums of this thread's two weight rows go.
  std::uint32_t targets_[2] = {};
  std::uint32_t target_barriers_[2] = {};
};

template <int Tokens>
__global__ void __launch_bounds__(ptx::kWarpgroupThreads) split_gemm(const __grid_constant__ SplitParams p) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  SplitBlock<Tokens> block(p, ptx::computed_once(shared_memory));
  if (!p.problem.constant_weights) ptx::wait_for_prior_kernels();
  block.fetch_weights();
  block.wait_for_activations();
  block.fetch_activations();
  ptx::allow_next_kernel();
  block.multiply_and_send();
  block.add_and_store();
}

}  // namespace

void launch_split(const gemm::Problem& problem, int splits, const Launch& launch) {
  SplitParams p{make_tensor_map(boxes_of(problem.b, kSplitColumns, kKBlockBytes)), problem,
                split_layout(problem, splits)};
  const Grid grid{
      dim3(splits, ceil_div(problem.a.rows, kSplitTokens), ceil_div(problem.b.rows, kSplitColumns)),
      ptx::kWarpgroupThreads, static_cast<std::size_t>(p.layout.bytes), static_cast<unsigned>(splits)};
  const std::size_t resident = std::min<std::size_t>(grid.blocks.x * grid.blocks.y * grid.blocks.z,
                                                     usable_sms(launch) * (kMaxSharedBytes / p.layout.bytes));
  if (problem.constant_weights && launch.follows_small_kernel)
    p.pace = Pace::of(resident * kWeightKBlockBytes);
  if (p.layout.tokens <= 8) return launch_kernel<split_gemm<8>>(grid, launch.stream, p);
  launch_kernel<split_gemm<kSplitTokens>>(grid, launch.stream, p);
}

}  // namespace samebits::fp8
