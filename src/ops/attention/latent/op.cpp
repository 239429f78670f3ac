#include "ops/attention/latent/op.hpp"

#include <array>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "core/power_of_two.hpp"
#include "ops/rowwise/norm/op.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

// It holds rows of `size` values of `dtype`.
void check_cache(Checker& check, const TensorView& cache, DType dtype, std::int64_t size) {
  attention::check_token_rows(check, "cache", cache);
  check.tensor("cache", cache).dtype(std::array{dtype, DType::u8});
  const std::int64_t width = cache.shape[2];
  const std::int64_t lacking = 2 * (kLatentRowSize - size);
  if (cache.dtype != DType::u8) {
    check.require(width == size, "cache must have rows of {} values, not {}", size, width);
  } else {
    check.require(width + lacking == kFp8LatentBytes || width + lacking == kNvfp4LatentBytes,
                  "cache must have rows of {} bytes for FP8 or {} for NVFP4, not {}",
                  kFp8LatentBytes - lacking, kNvfp4LatentBytes - lacking, width);
  }
}

// What both writes have, for rows of `size` values.
template <class Op>
void check_write(OverlapChecker& check, const Op& op, std::int64_t size) {
  attention::check_heads(check, "latent", op.latent, 2).dtype(kHalfTypes).matrix();
  check.read("latent", op.latent).shape({op.latent.shape[0], size});
  check.read("weight", op.weight).dtype(kFloatTypes).shape({kLatentSize}).matrix();
  check_cache(check, op.cache, op.latent.dtype, size);
  check.written("cache", op.cache);
  attention::check_distinct_heads(check, "cache", op.cache);
  check_epsilon(check, op.epsilon);
}

}  // namespace

void latent::check_queries_and_cache(OverlapChecker& check, const TensorView& q, const TensorView& cache) {
  check.tensor("q", q).dtype(kHalfTypes).rank(3);
  const std::int64_t size = q.shape[2] == kLatentSize ? kLatentSize : kLatentRowSize;
  attention::check_query_heads(check, q, q.dtype, size);
  check_cache(check, cache, q.dtype, size);
  check.read("cache", cache);
}

LatentAttention latent::rows_of(LatentAttention op, std::int64_t first, std::int64_t count) {
  for (TensorView* view : {&op.q, &op.out, &op.places.positions, &op.places.requests})
    *view = view->slice(0, first, count);
  if (op.tokens) op.tokens = op.tokens->slice(0, first, count);
  return op;
}

template <>
struct OpTraits<BareLatentWrite> {
  static Device check(const BareLatentWrite& op) {
    OverlapChecker check(BareLatentWrite::kName);
    check_write(check, op, kLatentSize);
    attention::check_indices(check, "slots", op.slots).shape({op.latent.shape[0]});
    return check.finish();
  }
  static bool is_empty(const BareLatentWrite& op) { return op.latent.shape[0] == 0; }
  static void twin(const BareLatentWrite& op) { latent::write_twin(latent::WriteCall(op)); }
  static auto kernels() { return latent::bare_write_variants(); }
};

template <>
struct OpTraits<LatentCacheWrite> {
  static Device check(const LatentCacheWrite& op) {
    OverlapChecker check(LatentCacheWrite::kName);
    check_write(check, op, kLatentRowSize);
    const std::int64_t rows = op.latent.shape[0];
    attention::check_query_heads(check, op.q, op.latent.dtype, kLatentRotarySize);
    check.read("q", op.q).shape({rows, op.q.shape[1], kLatentRotarySize});
    attention::check_new_rows(check, op.positions, op.table, op.slots, rows);
    attention::check_heads(check, "q_out", op.q_out, 3).dtype(op.q.dtype).shape(op.q.shape);
    check.written("q_out", op.q_out);
    attention::check_distinct_heads(check, "q_out", op.q_out);
    return check.finish();
  }
  static bool is_empty(const LatentCacheWrite& op) { return op.latent.shape[0] == 0; }
  static void twin(const LatentCacheWrite& op) { latent::write_twin(latent::WriteCall(op)); }
  static auto kernels() { return latent::write_variants(); }
};

template <>
struct OpTraits<LatentAttention> {
  static Device check(const LatentAttention& op) {
    OverlapChecker check(LatentAttention::kName);
    latent::check_queries_and_cache(check, op.q, op.cache);
    attention::check_places(check, op.places, op.q.shape[0]);
    attention::check_heads(check, "out", op.out, 3)
        .dtype(std::array{DType::f32, op.q.dtype})
        .shape(with_last(op.q.shape, kLatentSize));
    check.written("out", op.out);
    if (!same_view(op.out, op.q.slice(2, 0, kLatentSize))) check.read("q", op.q);
    attention::check_distinct_heads(check, "out", op.out);
    if (op.tokens) {
      check.read("tokens", *op.tokens)
          .dtype(DType::i32)
          .rank(2)
          .shape({op.q.shape[0], op.tokens->shape[1]})
          .matrix();
      check.require(op.tokens->shape[1] >= 1, "tokens must have a column");
    }
    attention::check_max_kv_length(check, op.max_kv_length, attention::kMaxKeys);
    attention::check_scale(check, op.scale);
    return check.finish();
  }
  static bool is_empty(const LatentAttention& op) { return op.q.shape[0] == 0; }
  static void twin(const LatentAttention& op) { latent::attention_twin(latent::Call(op)); }
  static auto kernels() { return latent::attention_variants(); }
  static TuningKey key(const LatentAttention& op) {
    return {LatentAttention::kName,
            op.q.shape[0],
            {{{"heads", op.q.shape[1]},
              {"keys", power_of_two(latent::Call(op).longest)},
              {"row", op.cache.shape[2]}}}};
  }
  static std::string_view choose(const LatentAttention& op) { return latent::choose_attention(op); }
};

SAMEBITS_DEFINE_OP(LatentCacheWrite);
SAMEBITS_DEFINE_OP(BareLatentWrite);
SAMEBITS_DEFINE_OP(LatentAttention);

}  // namespace samebits
