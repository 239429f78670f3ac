// The kernel of TokenScores, on mma.sync. A warp holds 32 keys in registers, and takes a few rows past them.
// It loads keys again only when a row belongs to another request, so a prompt's rows share them.
//
// The keys are the left operand and eight heads the right one. Within a step of 16, the order of the products
// is free, so a lane loads four adjacent values of both.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/attention/token_indexer/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits::token_indexer {
namespace {

constexpr int kThreads = 128;
constexpr int kLaneKeys = 4;
constexpr int kWarpKeys = 8 * kLaneKeys;
constexpr int kBlockKeys = kThreads / kWarpLanes * kWarpKeys;
constexpr int kSteps = kTokenKeySize / 16;

template <class Half>
class KeyScorer {
 public:
  __device__ explicit KeyScorer(const ScoreCall& call) : call_(call) {}

  __device__ __forceinline__ void score(int row) {
    const int length = call_.length_of(row);
    if (blockIdx.y == 0 && threadIdx.x == 0) call_.lengths[row] = length;
    if (first_token_ >= length) return;
    if (const sparse::PageLookup::Pages pages = call_.lookup.pages_of(row);
        pages.first != pages_.first || pages.count != pages_.count)
      load_keys(pages);

    float sums[kLaneKeys] = {};
#pragma unroll 2
    for (int first = 0; first < call_.heads; first += 8) add_heads(row, first, sums);

    float own = 0;  // Each of the four lanes stores one key's.
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 1);
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 2);
      own = chain_ == i ? sums[i] : own;
    }
    if (token(chain_) < length)
      call_.scores.row<float>(row)[token(chain_)] = has_slot_ ? narrow<float>(own) : -INFINITY;
  }

 private:
  [[nodiscard]] __device__ int token(int i) const { return first_token_ + 8 * i + place_; }

  // Those past a row's own may hold anything. Their scores are dropped.
  __device__ __forceinline__ void load_keys(sparse::PageLookup::Pages pages) {
    pages_ = pages;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int slot = call_.lookup.slot_of(pages, token(i));
      if (chain_ == i) has_slot_ = slot >= 0;
      const auto* key = reinterpret_cast<const uint2*>(call_.cache.at(max(slot, 0)));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint2 values = slot >= 0 ? key[4 * step + chain_] : uint2{};
        keys_[i / 2][step].pairs[i % 2] = values.x;
        keys_[i / 2][step].pairs[i % 2 + 2] = values.y;
      }
    }
  }

  __device__ __forceinline__ void add_heads(int row, int first, float (&sums)[kLaneKeys]) const {
    const auto* head = reinterpret_cast<const uint2*>(call_.q.at(row, first + place_));
    float dots[kLaneKeys / 2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint2 values = head[4 * step + chain_];
#pragma unroll
      for (int tile = 0; tile < kLaneKeys / 2; ++tile)
        ptx::mma_16x8x16<Half>(dots[tile], keys_[tile][step], values.x, values.y);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float weight =
          load_float(call_.weights.row(row), call_.weights.dtype, first + 2 * chain_ + which);
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) sums[i] = add_head(sums[i], dots[i / 2][i % 2 * 2 + which], weight);
    }
  }

  const ScoreCall& call_;
  int chain_ = static_cast<int>(threadIdx.x) % kChains;
  int place_ =
      static_cast<int>(threadIdx.x) % kWarpLanes / kChains;  // Among eight keys, and among eight heads.
  int first_token_ = static_cast<int>(blockIdx.y * kBlockKeys + threadIdx.x / kWarpLanes * kWarpKeys);
  sparse::PageLookup::Pages pages_{-1, -1};
  bool has_slot_ = false;
  ptx::Matrices keys_[kLaneKeys / 2][kSteps] = {};
};

// The grid is [runs of rows, runs of keys].
template <class Half>
__global__ void __launch_bounds__(kThreads)
    score_tokens(const __grid_constant__ ScoreCall call, int block_rows) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  KeyScorer<Half> scorer(call);
  const int first = static_cast<int>(blockIdx.x) * block_rows;
  const int end = min(first + block_rows, static_cast<int>(call.scores.rows));
#pragma unroll 1
  for (int row = first; row < end; ++row) scorer.score(row);
}

// A block takes about as many rows as a mean request has.
void launch_scores(const TokenScores& op, const Launch& launch) {
  constexpr std::int64_t kMostRows = 16;
  const ScoreCall call(op);
  const auto block_rows = static_cast<int>(
      std::clamp<std::int64_t>(call.scores.rows / std::max(call.lookup.requests, 1), 1, kMostRows));
  const Grid grid{dim3(ceil_div(call.scores.rows, block_rows), ceil_div(call.scores.columns, kBlockKeys)),
                  dim3(kThreads)};
  if (op.q.dtype == DType::bf16) {
    launch_kernel<score_tokens<Bf16>>(grid, launch.stream, call, block_rows);
  } else {
    launch_kernel<score_tokens<F16>>(grid, launch.stream, call, block_rows);
  }
}

}  // namespace

std::span<const Variant<TokenScores>> scores_variants() {
  static constexpr Variant<TokenScores> kVariant{"mma", launch_scores};
  return {&kVariant, 1};
}

}  // namespace samebits::token_indexer
