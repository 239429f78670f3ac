#include "ops/attention/tile_twin.hpp"

#include <cmath>
#include <cstring>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/attention/cache_formats.hpp"
#include "ops/attention/order.hpp"

namespace samebits::attention {
namespace {

template <class Weigh, class Half>
SAMEBITS_CPU_CLONES void weigh(const Weigh weigher, const float* scores, int keys, Half* __restrict weights) {
  for (int key = 0; key < keys; ++key) weights[key] = narrow<Half>(weigher(scores[key]));
}

SAMEBITS_CPU_CLONES void merge_sums(float* total, float total_factor, const float* part, float part_factor,
                                    std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) total[i] = merge(total[i], total_factor, part[i], part_factor);
}

}  // namespace

void QuerySums::clear(std::int64_t queries, std::int64_t size) {
  head_size = size;
  level.assign(queries, kEmptyLevel);
  weight.assign(queries, 0.0F);
  value.assign(queries * size, 0.0F);
}

void QuerySums::merge_in(std::int64_t query, float part_level, float part_weight, const float* part_values) {
  const float merged = std::fmax(level[query], part_level);
  const float total_factor = level_factor(level[query], merged);
  const float part_factor = level_factor(part_level, merged);
  level[query] = merged;
  merge_sums(&weight[query], total_factor, &part_weight, part_factor, 1);
  merge_sums(values_of(query), total_factor, part_values, part_factor, head_size);
}

template <class Half>
TileTwin<Half>::TileTwin(std::int64_t queries, const KeyForm& form, float scale, int numerics)
    : queries_(queries),
      form_(form),
      to_logit_(logit_scale(scale)),
      numerics_(numerics),
      q_(queries * form.key_size),
      k_(kTileKeys * form.key_size),
      widened_value_(form.is_fp8 ? form.value_size : 0),
      v_transposed_(form.value_size * kTileKeys),
      ones_(kTileKeys, narrow<Half>(1.0F)),
      weights_(queries * kTileKeys) {}

template <class Half>
void TileTwin<Half>::set_query(std::int64_t query, const std::byte* q) {
  std::memcpy(&q_[query * form_.key_size], q, form_.key_size * sizeof(Half));
}

template <class Half>
void TileTwin<Half>::set_key(int key, const std::byte* k, const std::byte* v) {
  const auto* value = reinterpret_cast<const Half*>(v);
  if (form_.is_fp8) {
    constexpr DType kDType = std::is_same_v<Half, Bf16> ? DType::bf16 : DType::f16;
    decode_fp8_head(k, static_cast<int>(form_.key_size), &k_[key * form_.key_size], kDType);
    decode_fp8_head(v, static_cast<int>(form_.value_size), widened_value_.data(), kDType);
    value = widened_value_.data();
  } else {
    std::memcpy(&k_[key * form_.key_size], k, form_.key_size * sizeof(Half));
  }
  Half* column = &v_transposed_[key];
  for (std::int64_t i = 0; i < form_.value_size; ++i) column[i * kTileKeys] = value[i];
}

template <class Half>
void TileTwin<Half>::score(int keys) {
  scores_.assign(queries_ * kTileKeys, 0.0F);
  const std::int64_t size = form_.key_size;
  tensor_core::chains<Half>({q_.data(), queries_, size}, {k_.data(), keys, size}, size, scores_.data(),
                            kTileKeys);
}

template <class Half>
void TileTwin<Half>::hide(int key) {
  for (std::int64_t query = 0; query < queries_; ++query) scores_[query * kTileKeys + key] = -INFINITY;
  for (std::int64_t i = 0; i < form_.value_size; ++i) v_transposed_[i * kTileKeys + key] = {};
}

template <class Half>
void TileTwin<Half>::add_keys(std::int64_t first, std::int64_t count, int keys, QuerySums& sums) {
  for (std::int64_t query = first; query < first + count; ++query) {
    const float* scores = &scores_[query * kTileKeys];
    float top = -INFINITY;
    for (int key = 0; key < keys; ++key) top = max_or_nan(top, scores[key]);
    const float level = next_level(sums.level[query], top, to_logit_);
    if (level != sums.level[query]) {
      const float factor = level_factor(sums.level[query], level);
      sums.level[query] = level;
      sums.weight[query] *= factor;
      for (std::int64_t i = 0; i < form_.value_size; ++i) sums.value[query * form_.value_size + i] *= factor;
    }
    Half* weights = &weights_[query * kTileKeys];
    numerics_ >= kOrderSince ? weigh(Weigher<Half>(level, to_logit_), scores, keys, weights)
                             : weigh(CubicWeigher<Half>(level, to_logit_), scores, keys, weights);
  }
  const tensor_core::Rows<Half> weights{&weights_[first * kTileKeys], count, kTileKeys};
  tensor_core::chains<Half>(weights, {v_transposed_.data(), form_.value_size, kTileKeys}, keys,
                            sums.values_of(first), form_.value_size);
  tensor_core::chains<Half>({ones_.data(), 1, kTileKeys}, weights, keys, &sums.weight[first], count);
}

template class TileTwin<Bf16>;
template class TileTwin<F16>;

}  // namespace samebits::attention
