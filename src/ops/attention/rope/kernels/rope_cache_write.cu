// The kernel of the head norms, RoPE and the cache write in one op. A group of head_size / 8 adjacent lanes
// takes a few heads of q, of k or of v, eight values to a lane. All three take the same path, since a warp
// may hold several groups.
#include <bit>
#include <utility>

#include "core/carve_out.hpp"
#include "core/divisor.hpp"
#include "ops/attention/rope/op.hpp"
#include "ops/attention/rope/order.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/norm/kernels/sums.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/hoisted.cuh"
#include "ptx/prefetch.cuh"

namespace samebits {
namespace {

enum Part : int { kQueries, kKeys, kValues };

struct PartOperands {
  HeadRows source;
  HeadRows target;              // Its tokens are the rows of q, or the slots of a cache.
  std::int64_t page_gap_bytes;  // What the step from a page to the next adds to that of its slots.
  const std::byte* weight;      // Null: no norm.
  DType weight_dtype;
  int heads;
  int first_group;
};

struct Operands {
  PartOperands parts[3];
  Matrix table;
  const std::int32_t* positions;
  const std::int32_t* slots;
  Divisor page_size;
  int slot_count;
  int lane_bits;     // Of a group.
  int half;          // Of the rotary size.
  float per_column;  // 1 / head_size
  float epsilon;
};

// What rotates a lane's vector. With `Vector`, the rotary size is a multiple of 16, so a vector lies on one
// side of each boundary, and its partner is another lane's vector.
template <bool Vector>
class Rotation {
 public:
  // Before the wait for prior kernels.
  __device__ __forceinline__ Rotation(const Operands& op, int column, bool rotates, int guess)
      : table_(op.table), column_(column), half_(rotates ? op.half : 0) {
    aim(guess);
    if (pair_of(column) < pairs_) ptx::prefetch_to_l2(row_ + column);
    ptx::hoisted(row_ + pair_of(column));
    ptx::hoisted(row_ + half_ + pair_of(column));
  }

  __device__ __forceinline__ void start_loads() {
    if constexpr (Vector) {
      cosines_ = widen(load_raw<true>(row_ + pair_of(column_), DType::f32, 0, pairs_ - pair_of(column_)),
                       DType::f32);
      sines_ =
          widen(load_raw<true>(row_ + half_ + pair_of(column_), DType::f32, 0, pairs_ - pair_of(column_)),
                DType::f32);
    } else {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        const int pair = pair_of(column_ + i);
        cosines_[i] = pair < pairs_ ? row_[pair] : 0;
        sines_[i] = pair < pairs_ ? row_[half_ + pair] : 0;
      }
    }
  }

  // After start_loads(), which served the guess.
  __device__ __forceinline__ void confirm(int position) {
    const bool is_past_table = position >= static_cast<int>(table_.rows);
    if (__builtin_expect(position != position_ || is_past_table, 0)) {
      aim(position);
      start_loads();
      if (is_past_table) cosines_ = filled_vec(float_from_bits(kNanF32));
    }
  }

  // For a whole warp.
  [[nodiscard]] __device__ __forceinline__ Vec8 apply(const RawVec8& raw, DType dtype) const {
    Vec8 x = widen(raw, dtype);
    Vec8 partner = widen(partner_of(raw), dtype);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const int column = Vector ? column_ : column_ + i;
      if (position_ < 0 || column >= 2 * half_) continue;
      // The high half's formula is the low half's with the sine negated.
      rotate_pair(x[i], partner[i], cosines_[i], column < half_ ? sines_[i] : -sines_[i]);
    }
    return x;
  }

 private:
  __device__ __forceinline__ void aim(int position) {
    position_ = position;
    row_ = table_.row<float>(position);
    pairs_ = static_cast<unsigned>(position) < static_cast<unsigned>(table_.rows) ? half_ : 0;
  }
  // At least half_ for a column that does not rotate.
  [[nodiscard]] __device__ __forceinline__ int pair_of(int column) const {
    return column < half_ ? column : column - half_;
  }
  [[nodiscard]] __device__ __forceinline__ int to_partner(int column) const {
    return column < half_ ? half_ : -half_;
  }

  [[nodiscard]] __device__ __forceinline__ RawVec8 partner_of(const RawVec8& raw) const {
    RawVec8 partner{};
    if constexpr (Vector) {
      const int lane = threadIdx.x + (to_partner(column_) >> 3);
#pragma unroll
      for (int i = 0; i < kVecSize / 2; ++i) partner.words[i] = __shfl_sync(kAllLanes, raw.words[i], lane);
    } else {
      __shared__ std::uint16_t values[kRowGridThreads * kVecSize];
      std::uint16_t* own = values + threadIdx.x * kVecSize;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) own[i] = raw.words[i / 2] >> (i % 2 * 16);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        partner.words[i / 2] |= std::uint32_t{own[i + to_partner(column_ + i)]} << (i % 2 * 16);
      }
      __syncwarp();
    }
    return partner;
  }

  Matrix table_;
  int column_;
  int half_;
  int position_;
  const float* row_;
  int pairs_;  // Zero if the table has no such row.
  Vec8 cosines_;
  Vec8 sines_;
};

template <DType Type, int Heads, bool Vector>
__global__ void __launch_bounds__(kRowGridThreads, 3) rotate_and_cache(const __grid_constant__ Operands op) {
  ptx::allow_next_kernel();
  const int row = blockIdx.x;
  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int lanes = 1 << op.lane_bits;
  __builtin_assume(lanes >= 8);
  const int group = thread >> op.lane_bits;
  const int column = (thread & (lanes - 1)) * kVecSize;
  const int which = group < op.parts[kKeys].first_group     ? kQueries
                    : group < op.parts[kValues].first_group ? kKeys
                                                            : kValues;
  const PartOperands part = op.parts[which];
  const int first_head = (group - part.first_group) * Heads;
  const int heads = part.heads - first_head;
  const bool has_norm = part.weight != nullptr;
  const std::byte* source = ptx::hoisted(address_of(part.source.row(row, first_head), Type, column));
  const std::byte* weight = ptx::hoisted(address_of(part.weight, part.weight_dtype, column));
  std::byte* target = ptx::hoisted(part.target.row(0, first_head) + column * 2);
  const std::int32_t* position_at = ptx::hoisted(op.positions + row);
  const std::int32_t* slot_at = ptx::hoisted(op.slots + row);
  if (has_norm && row == 0) ptx::prefetch_to_l2(weight);
  // The table's row hangs on the position, which would make two trips to memory after the wait. What is read
  // here may be stale, so it is only a guess, and it is read past L1.
  const int guess = *static_cast<const volatile std::int32_t*>(position_at);
  Rotation<Vector> rotation(op, column, which != kValues, guess);
  ptx::wait_for_prior_kernels();

  RawVec8 raw[Heads];
#pragma unroll
  for (int i = 0; i < Heads; ++i) {
    raw[i] = load_raw<true>(source + i * part.source.head_bytes, Type, 0, i < heads ? kVecSize : 0);
  }
  const int position = __ldcg(position_at);
  const int slot = __ldcg(slot_at);
  const RawVec8 raw_weight = load_raw<Vector>(weight, part.weight_dtype, 0, has_norm ? kVecSize : 0);
  rotation.start_loads();
  rotation.confirm(position);

  if (op.parts[kQueries].weight != nullptr || op.parts[kKeys].weight != nullptr) {
    const Vec8 weights = widen(raw_weight, part.weight_dtype);
#pragma unroll
    for (int i = 0; i < Heads; ++i) {
      const Vec8 x = widen(raw[i], Type);
      const float sum = tree_over_lanes(chain_of_squares(x), lanes);
      // The head size is a power of two, so this product has the bits of the quotient.
      const float inverse = inverse_rms(sum * op.per_column, 1, op.epsilon);
      if (has_norm) raw[i] = narrowed(normalized(x, inverse, weights), Type);
    }
  }

  const bool is_cached = which != kQueries;
  const bool stores = !is_cached || static_cast<unsigned>(slot) < static_cast<unsigned>(op.slot_count);
  const unsigned token = is_cached ? slot : row;
  target += token * part.target.token_bytes +
            static_cast<unsigned>(op.page_size.divide(token)) * part.page_gap_bytes;
#pragma unroll
  for (int i = 0; i < Heads; ++i) {
    const RawVec8 rotated = narrowed(rotation.apply(raw[i], Type), Type);
    // Values keep even the pattern of a NaN.
    if (which != kValues) raw[i] = rotated;
    if (stores && i < heads) {
      *reinterpret_cast<uint4*>(target + i * part.target.head_bytes) = {raw[i].words[0], raw[i].words[1],
                                                                        raw[i].words[2], raw[i].words[3]};
    }
  }
}

template <int Heads, bool Vector>
void launch_groups(const RopeCacheWrite& op, const Launch& launch) {
  int groups = 0;
  const auto part = [&](const TensorView& source, const TensorView& target,
                        const std::optional<TensorView>& weight) {
    const auto step = [&](int axis) { return target.strides[axis] * 2; };
    const auto heads = static_cast<int>(source.shape[1]);
    return PartOperands{.source = as_head_rows(source),
                        .target = {target.as<std::byte>(), step(-3), step(-2)},
                        .page_gap_bytes = target.rank() == 4 ? step(0) - target.shape[1] * step(1) : 0,
                        .weight = weight ? weight->as<std::byte>() : nullptr,
                        .weight_dtype = weight ? weight->dtype : source.dtype,
                        .heads = heads,
                        .first_group = std::exchange(groups, groups + ceil_div(heads, Heads))};
  };
  const auto lanes = static_cast<unsigned>(op.k.shape[2] / kVecSize);
  const Operands operands{
      .parts = {part(op.q, op.q, op.q_norm), part(op.k, op.k_cache, op.k_norm), part(op.v, op.v_cache, {})},
      .table = as_matrix(op.table),
      .positions = op.positions.as<std::int32_t>(),
      .slots = op.slots.as<std::int32_t>(),
      .page_size = Divisor::of(static_cast<int>(op.k_cache.shape[1])),
      .slot_count = static_cast<int>(op.k_cache.shape[0] * op.k_cache.shape[1]),
      .lane_bits = std::countr_zero(lanes),
      .half = static_cast<int>(op.table.shape[1] / 2),
      .per_column = 1.0F / static_cast<float>(op.k.shape[2]),
      .epsilon = op.epsilon};
  Grid grid = row_grid(op.q.shape[0], groups * lanes);
  if (Heads == 1) grid.shared_bytes = kSharedBytesBesideGemm;
  if (op.q.dtype == DType::bf16) {
    launch_kernel<rotate_and_cache<DType::bf16, Heads, Vector>>(grid, launch.stream, operands);
  } else {
    launch_kernel<rotate_and_cache<DType::f16, Heads, Vector>>(grid, launch.stream, operands);
  }
}

bool allows_vectors(const RopeCacheWrite& op) {
  const auto aligned = [](const std::optional<TensorView>& weight) {
    return !weight || whole_aligned_vecs(weight->shape[0], as_matrix(*weight));
  };
  return whole_aligned_vecs(op.table.shape[1] / 2, as_matrix(op.table)) && aligned(op.q_norm) &&
         aligned(op.k_norm);
}

}  // namespace

std::span<const Variant<RopeCacheWrite>> rope_cache_write_kernels() {
  static constexpr Variant<RopeCacheWrite> kVariants[] = {
      {"heads1", launch_groups<1, true>, allows_vectors},
      {"heads4", launch_groups<4, true>, allows_vectors},
      {"scalar", launch_groups<1, false>},
  };
  return kVariants;
}

}  // namespace samebits
