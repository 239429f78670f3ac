// The kernel of TokenScores, on mma.sync. A warp holds 32 keys in registers, and takes a few rows past them.
// It loads keys again only when a row belongs to another request, so a prompt's rows share them. A row's
// queries reach shared memory while the row before is scored.
//
// The keys are the left operand and eight heads the right one. Within a step of 16, the order of the products
// is free, so a lane loads four adjacent values of both.
#include <algorithm>

#include "core/launch.cuh"
#include "ops/attention/token_indexer/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace samebits::token_indexer {
namespace {

constexpr int kThreads = 128;
constexpr int kLaneKeys = 4;
constexpr int kWarpKeys = 8 * kLaneKeys;
constexpr int kBlockKeys = kThreads / kWarpLanes * kWarpKeys;
constexpr int kSteps = kTokenKeySize / 16;

// The padding puts four heads in different banks.
struct alignas(16) Head {
  uint2 values[kSteps][kChains];
  float weight;
  float padding[7];
};

// For the whole block.
__device__ __forceinline__ void fetch_heads(const ScoreCall& call, int row, Head* heads) {
  constexpr int kChunks = sizeof(Head::values) / sizeof(uint4);
  const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
  for (int head = thread / kChunks; head < call.heads; head += kThreads / kChunks) {
    ptx::copy_16_async(reinterpret_cast<uint4*>(heads[head].values) + thread % kChunks,
                       reinterpret_cast<const uint4*>(call.q.at(row, head)) + thread % kChunks,
                       sizeof(uint4));
  }
}

__device__ __forceinline__ float weight_of_thread(const ScoreCall& call, int row) {
  static_assert(kMaxTokenIndexHeads <= kThreads, "a thread takes one head's weight");
  return load_float(call.weights.row(row), call.weights.dtype,
                    min(static_cast<int>(threadIdx.x), call.heads - 1));
}

template <class Half>
class KeyScorer {
 public:
  __device__ explicit KeyScorer(const ScoreCall& call) : call_(call) {}

  __device__ __forceinline__ void prepare(int row, int length) {
    if (first_token_ >= length) return;
    if (const sparse::PageLookup::Pages pages = call_.lookup.pages_of(row);
        pages.first != pages_.first || pages.count != pages_.count)
      load_keys(pages);
  }

  __device__ __forceinline__ void score(int row, int length, const Head* heads) const {
    if (first_token_ >= length) return;
    float sums[kLaneKeys] = {};
#pragma unroll 2
    for (int first = 0; first < call_.heads; first += 8) add_heads(heads + first, sums);

    // Each of the four lanes ends with one key's.
    const auto add_across = [&](int lanes, float low, float high) {
      const bool is_high = (chain_ & lanes) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, lanes);
    };
    const float own = add_across(2, add_across(1, sums[0], sums[1]), add_across(1, sums[2], sums[3]));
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

  __device__ __forceinline__ void add_heads(const Head* eight, float (&sums)[kLaneKeys]) const {
    float dots[kLaneKeys / 2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint2 values = eight[place_].values[step][chain_];
#pragma unroll
      for (int tile = 0; tile < kLaneKeys / 2; ++tile)
        ptx::mma_16x8x16<Half>(dots[tile], keys_[tile][step], values.x, values.y);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float weight = eight[2 * chain_ + which].weight;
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
  extern __shared__ Head two_rows[];
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  const auto thread = static_cast<int>(threadIdx.x);
  const int first = static_cast<int>(blockIdx.x) * block_rows;
  const int rows = min(block_rows, static_cast<int>(call.scores.rows) - first);
  // Lane i of each warp knows the length of row i.
  const int own_length = thread % kWarpLanes < rows ? call.length_of(first + thread % kWarpLanes) : 0;
  if (blockIdx.y == 0 && thread < rows) call.lengths[first + thread] = own_length;
  if (__all_sync(kAllLanes, own_length <= static_cast<int>(blockIdx.y) * kBlockKeys)) return;

  KeyScorer<Half> scorer(call);
  fetch_heads(call, first, two_rows);
  float weight = weight_of_thread(call, first);
#pragma unroll 1
  for (int i = 0; i < rows; ++i) {
    const int length = __shfl_sync(kAllLanes, own_length, i);
    Head* heads = two_rows + i % 2 * call.heads;
    scorer.prepare(first + i, length);
    if (thread < call.heads) heads[thread].weight = weight;
    ptx::wait_for_all_copies();
    __syncthreads();
    if (i + 1 < rows) {
      fetch_heads(call, first + i + 1, two_rows + (i + 1) % 2 * call.heads);
      weight = weight_of_thread(call, first + i + 1);
    }
    scorer.score(first + i, length, heads);
  }
}

// A block takes about as many rows as a mean request has.
void launch_scores(const TokenScores& op, const Launch& launch) {
  constexpr std::int64_t kMostRows = kWarpLanes;
  const ScoreCall call(op);
  const auto block_rows = static_cast<int>(
      std::clamp<std::int64_t>(call.scores.rows / std::max(call.lookup.requests, 1), 1, kMostRows));
  const Grid grid{dim3(ceil_div(call.scores.rows, block_rows), ceil_div(call.scores.columns, kBlockKeys)),
                  dim3(kThreads), std::min(block_rows, 2) * call.heads * sizeof(Head)};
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
