#include "ops/attention/latent/partials.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"

namespace samebits {

latent::Call latent::call_of(const LatentPartials& op) {
  Call call(
      LatentAttention{op.q, op.cache, op.places, op.q.slice(2, 0, kLatentSize), op.max_kv_length, op.scale});
  call.deal = {Divisor::of(op.ranks), op.rank};
  call.lookup.pages *= op.ranks;
  call.partials = attention::RowPartials(op.sums);
  return call;
}

latent::MergeRule::MergeRule(const LatentMerge& op)
    : sums(as_head_rows(op.sums)),
      out(as_head_rows(op.out)),
      out_dtype(op.out.dtype),
      lookup(sparse::PageLookup::of({op.places.requests, op.places.kv_indptr, op.places.kv_indices, 1, 0})),
      positions(op.places.positions.as<int>()),
      deal{Divisor::of(static_cast<int>(op.sums.shape[0]))},
      max_kv_length(static_cast<int>(op.max_kv_length)),
      segments(static_cast<int>(dealt_segments(op.max_kv_length, op.sums.shape[0]))),
      rows(op.out.shape[0]),
      items(static_cast<int>(op.out.shape[1]) * kHeadItems) {}

namespace {

void check_deal(OverlapChecker& check, std::int64_t ranks, const RowPlaces& places, std::int64_t rows,
                std::int64_t max_kv_length) {
  constexpr std::int64_t kMaxRanks = 64;
  check.require(ranks >= 1 && ranks <= kMaxRanks, "there must be 1 to {} ranks, not {}", kMaxRanks, ranks);
  attention::check_places(check, places, rows);
  attention::check_max_kv_length(check, max_kv_length, attention::kMaxKeys);
}

}  // namespace

template <>
struct OpTraits<LatentPartials> {
  static Device check(const LatentPartials& op) {
    OverlapChecker check(LatentPartials::kName);
    latent::check_queries_and_cache(check, op.q, op.cache);
    check.read("q", op.q);
    check_deal(check, op.ranks, op.places, op.q.shape[0], op.max_kv_length);
    check.require(op.rank >= 0 && op.rank < op.ranks, "there is no rank {} of {}", op.rank, op.ranks);
    check.require(op.cache.shape[0] * op.cache.shape[1] <= kMaxExtent * 2 / op.ranks - 1,
                  "the ranks' caches must have fewer than 2^31 slots together");
    check.written("sums", op.sums)
        .dtype(DType::f32)
        .shape({op.q.shape[0], op.q.shape[1], latent::dealt_segments(op.max_kv_length, op.ranks),
                latent::kPartialSize})
        .packed()
        .aligned(2 * sizeof(float));
    check.require(op.sums.elements() / latent::kPartialSize <= kMaxExtent,
                  "sums may have at most {} segments in all", kMaxExtent);
    attention::check_scale(check, op.scale);
    return check.finish();
  }
  static bool is_empty(const LatentPartials& op) { return op.sums.elements() == 0; }
  static void twin(const LatentPartials& op) { latent::attention_twin(latent::call_of(op)); }
  static auto kernels() { return latent::partials_variants(); }
  static std::string_view choose(const LatentPartials& op) { return latent::choose_partials(op); }
};

template <>
struct OpTraits<LatentMerge> {
  static Device check(const LatentMerge& op) {
    constexpr std::int64_t kMaxHeads = 4096;
    OverlapChecker check(LatentMerge::kName);
    attention::check_heads(check, "out", op.out, 3)
        .dtype(kFloatTypes)
        .shape(with_last(op.out.shape, kLatentSize));
    check.written("out", op.out);
    attention::check_distinct_heads(check, "out", op.out);
    check.require(op.out.shape[1] <= kMaxHeads, "out may have at most {} heads, not {}", kMaxHeads,
                  op.out.shape[1]);
    const Argument sums = check.read("sums", op.sums).dtype(DType::f32).rank(3);
    const std::int64_t ranks = op.sums.shape[0];
    check_deal(check, ranks, op.places, op.out.shape[0], op.max_kv_length);
    sums.shape({ranks, op.out.shape[0],
                op.out.shape[1] * latent::dealt_segments(op.max_kv_length, ranks) * latent::kPartialSize});
    check.require(op.sums.strides[2] == 1 || op.sums.elements() == 0,
                  "sums must have a contiguous last axis");
    return check.finish();
  }
  static bool is_empty(const LatentMerge& op) { return op.out.elements() == 0; }
  static void twin(const LatentMerge& op) { apply_by_item(latent::MergeRule(op)); }
  static auto kernels() { return latent::merge_variants(); }
};

SAMEBITS_DEFINE_OP(LatentPartials);
SAMEBITS_DEFINE_OP(LatentMerge);

}  // namespace samebits
