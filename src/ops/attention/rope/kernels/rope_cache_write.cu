// The kernel of the head norms, RoPE and the cache write in one op. A group of head_size / 8 adjacent lanes
// takes a few heads of q, of k or of v, eight values to a lane. All three take the same path, since a warp
// may hold several groups.
#include <bit>
#include <utility>

#include "core/carve_out.hpp"
#include "core/divisor.hpp"
#include "ops/attention/kernels/cache_formats.cuh"
#include "ops/attention/layout.hpp"
#include "ops/attention/rope/kernels/rotation.cuh"
#include "ops/attention/rope/op.hpp"
#include "ops/rowwise/kernels/row_grid.cuh"
#include "ops/rowwise/kernels/vec8.cuh"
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

template <DType Type, int Heads, bool Vector, bool Fp8Cache>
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
  Rotation<Vector> rotation(op.table, column, which != kValues ? op.half : 0, guess);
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
      const RawVec8 normed = normalized_head(raw[i], Type, weights, lanes, op.per_column, op.epsilon);
      if (has_norm) raw[i] = normed;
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
    if constexpr (Fp8Cache) {
      std::byte* head = target - column * 2 + i * part.target.head_bytes;
      attention::store_fp8_head(is_cached && stores && i < heads ? head : nullptr, column,
                                widen(raw[i], Type), lanes);
      if (is_cached) continue;
    }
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
    const auto step = [&](int axis) {
      return target.strides[axis] * static_cast<std::int64_t>(size_of(target.dtype));
    };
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
  const auto launch_for = [&]<DType Type>(std::integral_constant<DType, Type>) {
    if (attention::is_fp8(op.k_cache)) {
      launch_kernel<rotate_and_cache<Type, Heads, Vector, true>>(grid, launch.stream, operands);
    } else {
      launch_kernel<rotate_and_cache<Type, Heads, Vector, false>>(grid, launch.stream, operands);
    }
  };
  op.q.dtype == DType::bf16 ? launch_for(std::integral_constant<DType, DType::bf16>{})
                            : launch_for(std::integral_constant<DType, DType::f16>{});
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
