// The kernel of IndexPrepare. A block takes a row, and 16 lanes a head: two warps for the queries, and half
// of a third for the keys.
//
// The first new row of each block of tokens compresses it. So only a request's first row reads its ring, and
// the same lanes then refill it: no other thread touches the ring, however long the chunk.
#include <array>

#include "core/launch.cuh"
#include "ops/attention/indexer/kernels/find_rows.cuh"
#include "ops/attention/indexer/op.hpp"
#include "ops/attention/indexer/order.hpp"
#include "ops/attention/rope/order.hpp"
#include "ptx/dependent_launch.cuh"

namespace samebits::indexer {
namespace {

constexpr int kHeadLanes = kIndexHeadSize / kVecSize;
constexpr int kQueryThreads = kIndexHeads * kHeadLanes;
constexpr int kThreads = kQueryThreads + kWarpLanes;
constexpr unsigned kKeyLanes = (1U << kHeadLanes) - 1;

static_assert(kNormChain == kVecSize, "a lane sums one chain");

__device__ __forceinline__ int own_column() { return static_cast<int>(threadIdx.x % kHeadLanes) * kVecSize; }

__device__ __forceinline__ RawVec8 load_fragment(const void* head, DType dtype) {
  return load_raw<true>(head, dtype, own_column(), kIndexHeadSize);
}

__device__ __forceinline__ void store_fragment(void* head, DType dtype, const Vec8& vec) {
  store_vec<true>(head, dtype, own_column(), kIndexHeadSize, vec);
}

// A lane's part of the norm and the rotation. Making it starts the loads.
class Encoder {
 public:
  __device__ __forceinline__ Encoder(const PrepareCall& call, const Matrix& weight, int position)
      : half_(static_cast<int>(call.rope_table.columns) / 2),
        epsilon_(call.epsilon),
        weight_dtype_(weight.dtype),
        weight_(load_fragment(weight.data, weight.dtype)) {
    const int pair = own_column() < half_ ? own_column() : own_column() - half_;
    cosine_ = load_raw<true>(call.rope_table.row(position), DType::f32, pair, half_);
    sine_ = load_raw<true>(call.rope_table.row(position), DType::f32, half_ + pair, 2 * half_);
  }

  [[nodiscard]] __device__ __forceinline__ Vec8 encode(Vec8 x, unsigned lanes) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) sum = fmaf(x[i], x[i], sum);
#pragma unroll
    for (int step = 1; step < kHeadLanes; step *= 2) sum += __shfl_xor_sync(lanes, sum, step);
    const float inverse = inverse_rms(sum, kIndexHeadSize, epsilon_);

    const Vec8 weight = widen(weight_, weight_dtype_);
    const Vec8 cosine = widen(cosine_, DType::f32);
    const Vec8 sine = widen(sine_, DType::f32);
    const bool is_low = own_column() < half_;
    const int partner = (own_column() + (is_low ? half_ : -half_)) / kVecSize;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      x[i] = scaled_by_norm(x[i], inverse, weight[i]);
      const float other = __shfl_sync(lanes, x[i], partner, kHeadLanes);
      float low = is_low ? x[i] : other;
      float high = is_low ? other : x[i];
      rotate_pair(low, high, cosine[i], sine[i]);
      if (own_column() < 2 * half_) x[i] = is_low ? low : high;
    }
    return x;
  }

 private:
  int half_;  // Of the rotary size.
  float epsilon_;
  DType weight_dtype_;
  RawVec8 weight_;
  RawVec8 cosine_;
  RawVec8 sine_;
};

__device__ __forceinline__ void write_queries(const PrepareCall& call, int row, int context) {
  const int head = static_cast<int>(threadIdx.x / kHeadLanes);
  Vec8 x = filled_vec(filler(context));
  if (context > 0) {
    const RawVec8 raw = load_fragment(call.q.row(row, head), call.q.dtype);
    x = Encoder(call, call.q_weight, context - 1).encode(widen(raw, call.q.dtype), kAllLanes);
  }
  store_fragment(call.q_out.row(row, head), call.q_out.dtype, x);
}

__device__ __forceinline__ void write_block(const PrepareCall& call, const Run& request, int ring,
                                            int block) {
  const NewTokens tokens(call.batch, request);
  const int first = block * kIndexBlockTokens;
  const int page = call.batch.page_of(request, block);
  const Encoder encoder(call, call.k_weight, first);
  RawVec8 raw[kIndexBlockTokens];
#pragma unroll
  for (int i = 0; i < kIndexBlockTokens; ++i) {
    const std::byte* key = call.raw_key(tokens, ring, first + i);
    // All ones are NaN in each format.
    raw[i] =
        key == nullptr ? RawVec8{{~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U}} : load_fragment(key, call.k.dtype);
  }
  Vec8 keys[kIndexBlockTokens];
#pragma unroll
  for (int i = 0; i < kIndexBlockTokens; ++i) keys[i] = widen(raw[i], call.k.dtype);
  Vec8 mean;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) mean[i] = block_mean(keys[0][i], keys[1][i], keys[2][i], keys[3][i]);
  const Vec8 key = encoder.encode(mean, kKeyLanes);
  if (call.batch.has_page(page)) store_fragment(call.batch.key(page, block), call.batch.cache.dtype, key);
}

// Each lane overwrites only the columns that it read.
__device__ __forceinline__ void keep_latest_keys(const PrepareCall& call, const NewTokens& tokens, int ring) {
  const bool is_wide = call.k.dtype == DType::f32;
  const int chunk = own_column() / kVecSize * (is_wide ? 2 : 1);
#pragma unroll 1
  for (int position = call.first_kept(tokens); position < tokens.end; ++position) {
    const RawVec8 key = load_fragment(call.k.row(tokens.row_of_zero + position), call.k.dtype);
    uint4* kept = reinterpret_cast<uint4*>(call.kept_key(ring, position)) + chunk;
    kept[0] = {key.words[0], key.words[1], key.words[2], key.words[3]};
    if (is_wide) kept[1] = {key.words[4], key.words[5], key.words[6], key.words[7]};
  }
}

__global__ void __launch_bounds__(kThreads) prepare_index(const __grid_constant__ PrepareCall call) {
  ptx::allow_next_kernel();
  ptx::wait_for_prior_kernels();
  // Owned rows are consecutive. Block i takes the i-th of them, and row i if no request owns it.
  const int index = static_cast<int>(blockIdx.x);
  const FoundRows found = find_rows<1>(call.batch, index);
  const Run& request = found.request;
  const int context = call.batch.context(request, found.skipped);
  if (threadIdx.x < kQueryThreads) {
    if (!found.owns(index)) write_queries(call, index, found.unowned_context);
    if (request.rows > 0) write_queries(call, request.first_row + found.skipped, context);
    return;
  }
  if (threadIdx.x >= kQueryThreads + kHeadLanes || request.rows == 0 || context <= 0) return;

  const NewTokens tokens(call.batch, request);
  const int ring = call.ring_ids[request.request];
  const int position = context - 1;
  const int block = position / kIndexBlockTokens;
  const bool is_first = position == tokens.first;
  if ((is_first || position % kIndexBlockTokens == 0) && block < tokens.end / kIndexBlockTokens) {
    write_block(call, request, ring, block);
  }
  if (is_first && call.has_ring(ring)) keep_latest_keys(call, tokens, ring);
}

void launch_rows(const IndexPrepare& op, const Launch& launch) {
  launch_kernel<prepare_index>({dim3(op.q.shape[0]), dim3(kThreads)}, launch.stream, PrepareCall(op));
}

}  // namespace

std::span<const Variant<IndexPrepare>> prepare_kernels() {
  static constexpr std::array kVariants{Variant<IndexPrepare>{"rows", launch_rows}};
  return kVariants;
}

}  // namespace samebits::indexer
