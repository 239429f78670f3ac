#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/attention/token_indexer/op.hpp"
#include "ops/rowwise/norm/order.hpp"

namespace samebits::token_indexer {
namespace {

// In the order of RmsNorm's sum: chains, and then a tree.
float mean_of(const std::array<float, kTokenKeySize>& values) {
  std::array<float, kTokenKeySize / kNormChain> sums{};
  for (int i = 0; i < kTokenKeySize; ++i) sums[i / kNormChain] += values[i];
  for (std::size_t step = 1; step < sums.size(); step *= 2) {
    for (std::size_t i = 0; i < sums.size(); i += 2 * step) sums[i] += sums[i + step];
  }
  return sums[0] / kTokenKeySize;
}

void norm_key(const NormCall& call, std::int64_t row, std::byte* key) {
  std::array<float, kTokenKeySize> values{};
  for (int i = 0; i < kTokenKeySize; ++i) values[i] = load_float(call.k.row(row), call.k.dtype, i);
  const float mean = mean_of(values);
  for (float& value : values) value -= mean;
  const float inverse =
      inverse_rms(sum_of_squares(values.data(), DType::f32, kTokenKeySize), kTokenKeySize, call.epsilon);

  for (int i = 0; i < kTokenKeySize; ++i) {
    store_float(key, call.k.dtype, i,
                layer_normed(values[i], inverse, load_float(call.weight.data, call.weight.dtype, i),
                             load_float(call.bias.data, call.bias.dtype, i)));
  }
}

void write_row(const WriteCall& call, std::int64_t row) {
  for (int head = 0; head < call.heads; ++head)
    call.rotation.turn(row, call.q.at(row, head), call.q.at(row, head));
  if (!call.cache.has_slot(call.slots[row])) return;

  std::byte* key = call.cache.at(call.slots[row]);
  norm_key(call.norm, row, key);
  call.rotation.turn(row, key, key);
}

constexpr int kKeysTogether = 256;

template <class Half>
SAMEBITS_CPU_CLONES void score_keys(const ScoreCall& call, int row, int first, int count) {
  const sparse::PageLookup::Pages pages = call.lookup.pages_of(row);
  std::vector<Half> keys(std::int64_t{count} * kTokenKeySize);
  std::array<int, kKeysTogether> slots{};
  for (int key = 0; key < count; ++key) {
    slots[key] = call.lookup.slot_of(pages, first + key);
    if (slots[key] >= 0)
      std::memcpy(&keys[std::int64_t{key} * kTokenKeySize], call.cache.at(slots[key]),
                  kTokenKeySize * sizeof(Half));
  }

  std::vector<float> dots(std::int64_t{call.heads} * count);
  const tensor_core::Rows<Half> heads{reinterpret_cast<const Half*>(call.q.at(row, 0)), call.heads,
                                      call.q.head_bytes / std::int64_t{sizeof(Half)}};
  tensor_core::chains<Half>(heads, {keys.data(), count, kTokenKeySize}, kTokenKeySize, dots.data(), count);

  std::array<std::array<float, kKeysTogether>, kChains> sums{};
  for (int head = 0; head < call.heads; ++head) {
    const float weight = load_float(call.weights.row(row), call.weights.dtype, head);
    auto& chain = sums[chain_of(head)];
    for (int key = 0; key < count; ++key) chain[key] = add_head(chain[key], dots[head * count + key], weight);
  }
  for (int key = 0; key < count; ++key) {
    const float score = (sums[0][key] + sums[1][key]) + (sums[2][key] + sums[3][key]);
    call.scores.row<float>(row)[first + key] = slots[key] >= 0 ? narrow<float>(score) : -INFINITY;
  }
}

}  // namespace

void norm_twin(const KeyNorm& op) {
  const NormCall call(op);
  for (std::int64_t row = 0; row < call.k.rows; ++row) norm_key(call, row, call.k.row(row));
}

void write_twin(const TokenKeyWrite& op) {
  const WriteCall call(op);
  parallel_for(call.norm.k.rows, rows_per_piece(op.q.shape[1] * kTokenKeySize),
               [&](std::int64_t first, std::int64_t end) {
                 for (std::int64_t row = first; row < end; ++row) write_row(call, row);
               });
}

void scores_twin(const TokenScores& op) {
  const ScoreCall call(op);
  int longest = 0;
  for (int row = 0; row < call.scores.rows; ++row) {
    call.lengths[row] = call.length_of(row);
    longest = std::max(longest, call.lengths[row]);
  }
  const int runs = ceil_div(longest, kKeysTogether);
  parallel_for(call.scores.rows * runs, 1, [&](std::int64_t first_item, std::int64_t end) {
    for (std::int64_t item = first_item; item < end; ++item) {
      const auto row = static_cast<int>(item / runs);
      const int first = static_cast<int>(item % runs) * kKeysTogether;
      const int count = std::min(kKeysTogether, call.lengths[row] - first);
      if (count <= 0) continue;
      op.q.dtype == DType::bf16 ? score_keys<Bf16>(call, row, first, count)
                                : score_keys<F16>(call, row, first, count);
    }
  });
}

}  // namespace samebits::token_indexer
