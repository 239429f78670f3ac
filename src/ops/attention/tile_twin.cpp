#include "ops/attention/tile_twin.hpp"

#include <cmath>
#include <cstring>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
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
TileTwin<Half>::TileTwin(std::int64_t queries, std::int64_t head_size, float scale, int numerics)
    : queries_(queries),
      size_(head_size),
      to_logit_(logit_scale(scale)),
      numerics_(numerics),
      q_(queries * size_),
      k_(kTileKeys * size_),
      v_transposed_(size_ * kTileKeys),
      ones_(kTileKeys, narrow<Half>(1.0F)),
      weights_(queries * kTileKeys) {}

template <class Half>
void TileTwin<Half>::set_query(std::int64_t query, const std::byte* q) {
  std::memcpy(&q_[query * size_], q, size_ * sizeof(Half));
}

template <class Half>
void TileTwin<Half>::set_key(int key, const std::byte* k, const std::byte* v) {
  std::memcpy(&k_[key * size_], k, size_ * sizeof(Half));
  const auto* value = reinterpret_cast<const Half*>(v);
  Half* column = &v_transposed_[key];
  for (std::int64_t i = 0; i < size_; ++i) column[i * kTileKeys] = value[i];
}

template <class Half>
void TileTwin<Half>::score(int keys) {
  scores_.assign(queries_ * kTileKeys, 0.0F);
  tensor_core::chains<Half>({q_.data(), queries_, size_}, {k_.data(), keys, size_}, size_, scores_.data(),
                            kTileKeys);
}

template <class Half>
void TileTwin<Half>::hide(int key) {
  for (std::int64_t query = 0; query < queries_; ++query) scores_[query * kTileKeys + key] = -INFINITY;
  for (std::int64_t i = 0; i < size_; ++i) v_transposed_[i * kTileKeys + key] = {};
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
      for (std::int64_t i = 0; i < size_; ++i) sums.value[query * size_ + i] *= factor;
    }
    Half* weights = &weights_[query * kTileKeys];
    numerics_ >= kOrderSince ? weigh(Weigher<Half>(level, to_logit_), scores, keys, weights)
                             : weigh(CubicWeigher<Half>(level, to_logit_), scores, keys, weights);
  }
  const tensor_core::Rows<Half> weights{&weights_[first * kTileKeys], count, kTileKeys};
  tensor_core::chains<Half>(weights, {v_transposed_.data(), size_, kTileKeys}, keys, sums.values_of(first),
                            size_);
  tensor_core::chains<Half>({ones_.data(), 1, kTileKeys}, weights, keys, &sums.weight[first], count);
}

template class TileTwin<Bf16>;
template class TileTwin<F16>;

}  // namespace samebits::attention
