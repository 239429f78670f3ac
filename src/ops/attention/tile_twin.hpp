// One tile of keys on the CPU: scores, weights and sums. It does not matter here where the keys came from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/attention/layout.hpp"

namespace samebits::attention {

// The softmax of some queries over some keys, not yet normalised.
struct QuerySums {
  void clear(std::int64_t queries, std::int64_t size);
  [[nodiscard]] float* values_of(std::int64_t query) { return value.data() + query * head_size; }
  [[nodiscard]] const float* values_of(std::int64_t query) const { return value.data() + query * head_size; }
  // Takes in the query's next segment.
  void merge_in(std::int64_t query, float part_level, float part_weight, const float* part_values);

  std::int64_t head_size = 0;
  std::vector<float> level;
  std::vector<float> weight;
  std::vector<float> value;
};

// What set_key() is given.
struct KeyForm {
  std::int64_t key_size;
  std::int64_t value_size;
  bool is_fp8 = false;  // Both are heads of an FP8 cache.

  static KeyForm of(const TensorView& cache) {
    return {head_size_of(cache), head_size_of(cache), attention::is_fp8(cache)};
  }
};

// For queries that read one KV head.
template <class Half>
class TileTwin {
 public:
  TileTwin(std::int64_t queries, const KeyForm& form, float scale, int numerics);

  void set_query(std::int64_t query, const std::byte* q);
  void set_key(int key, const std::byte* k, const std::byte* v);
  // Of every query against the tile's first `keys`.
  void score(int keys);
  // After score(): the key gets a score of -infinity and a value of zero.
  void hide(int key);
  // For neighbouring queries that all see the first `keys`.
  void add_keys(std::int64_t first, std::int64_t count, int keys, QuerySums& sums);

 private:
  std::int64_t queries_;
  KeyForm form_;
  float to_logit_;
  int numerics_;
  std::vector<Half> q_;
  std::vector<Half> k_;
  std::vector<Half> widened_value_;
  std::vector<Half> v_transposed_;
  std::vector<Half> ones_;
  std::vector<Half> weights_;
  std::vector<float> scores_;
};

}  // namespace samebits::attention
