#include <cmath>

#include "core/dispatch.hpp"
#include "ops/indexer/checks.hpp"
#include "ops/indexer/prepare.hpp"

namespace samebits {

template <>
struct OpTraits<IndexPrepare> {
  static Device check(const IndexPrepare& op) {
    constexpr std::int64_t kMaxPositions = std::int64_t{1} << 24;
    constexpr std::int64_t kMaxRingSize = 256;
    indexer::CallChecker check(IndexPrepare::kName);
    check.written("q_out", op.q_out);
    check.tensor("q", op.q);
    if (!same_view(op.q_out, op.q)) check.read("q", op.q);
    check.written("index_cache", op.index_cache);
    check.batch(op);
    check.tensor("q_out", op.q_out).shape(op.q.shape);
    check.heads("q_out", op.q_out);

    const auto floats = [&](std::string_view name, const TensorView& view, const Dims& shape) {
      check.read(name, view).dtype(kFloatTypes).shape(shape).matrix().aligned(16);
    };
    floats("k", op.k, {op.q.shape[0], kIndexHeadSize});
    floats("q_weight", op.q_weight, {kIndexHeadSize});
    floats("k_weight", op.k_weight, {kIndexHeadSize});
    check.require(std::isfinite(op.epsilon) && op.epsilon >= 0,
                  "epsilon must be finite and not negative, not {}", op.epsilon);

    check.read("rope_table", op.rope_table).dtype(DType::f32).rank(2).matrix().aligned(16);
    const Dims& table = op.rope_table.shape;
    check.require(table[0] <= kMaxPositions, "rope_table has {} positions, past the limit of {}", table[0],
                  kMaxPositions);
    check.require(table[1] % 16 == 0 && table[1] <= kIndexHeadSize,
                  "rope_table's width must be a multiple of 16, up to {}, not {}", kIndexHeadSize, table[1]);

    check.indices("ring_ids", op.ring_ids).shape(op.kv_last_page_len.shape);
    check.written("raw_keys", op.raw_keys).dtype(op.k.dtype);
    check.heads("raw_keys", op.raw_keys);
    check.require(op.raw_keys.shape[1] >= kIndexBlockTokens - 1 && op.raw_keys.shape[1] <= kMaxRingSize,
                  "raw_keys' rings must hold {} to {} keys, not {}", kIndexBlockTokens - 1, kMaxRingSize,
                  op.raw_keys.shape[1]);
    return check.finish();
  }
  static bool is_empty(const IndexPrepare& op) { return op.q.shape[0] == 0; }
  static void twin(const IndexPrepare& op) { indexer::prepare_twin(indexer::PrepareCall(op)); }
  static auto kernels() { return indexer::prepare_kernels(); }
};

SAMEBITS_DEFINE_OP(IndexPrepare);

}  // namespace samebits
