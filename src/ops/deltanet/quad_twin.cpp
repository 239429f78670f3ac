// The delta rule of numerics version 1. Loops run along value columns, so that they vectorise.
#include <algorithm>
#include <array>
#include <vector>

#include "core/parallel.hpp"
#include "ops/deltanet/quad_order.hpp"
#include "ops/deltanet/twin.hpp"

namespace samebits::deltanet {
namespace {

// The delta rule of one request, from stored_before on.
class Recurrence {
 public:
  // Value columns that are taken through the tokens together. Their part of the matrix stays in L1.
  static constexpr int kColumns = 32;

  Recurrence(const NetCall& call, const Request& request)
      : call_(call),
        request_(request),
        heads_(DType::f32, {call.value_of(call.value_heads()), tokens(), kSize}),
        gates_(call.value_heads() * tokens()),
        overlaps_(call.value_of(0) * tokens()) {}

  void run() {
    const std::int64_t heads = heads_.view().shape[0];
    parallel_for(heads, rows_per_piece(tokens() * kSize), [this](std::int64_t first, std::int64_t end) {
      for (int head = static_cast<int>(first); head < end; ++head) prepare(head);
    });
    parallel_for(call_.value_of(0), rows_per_piece(tokens() * kSize),
                 [this](std::int64_t first, std::int64_t end) {
                   for (int head = static_cast<int>(first); head < end; ++head) prepare_overlaps(head);
                 });
    constexpr int kParts = kSize / kColumns;
    parallel_for(std::int64_t{call_.value_heads()} * kParts, kParts,
                 [this](std::int64_t first, std::int64_t end) {
                   for (int part = static_cast<int>(first); part < end; ++part)
                     recur(part / kParts, part % kParts * kColumns);
                 });
  }

 private:
  using Row = std::array<float, kColumns>;
  using Four = std::array<float, kQuad>;

  struct Gates {
    float beta;
    float scale;  // The product of the quad's decays so far.
  };

  [[nodiscard]] std::int64_t tokens() const { return request_.end() - request_.stored_before; }
  [[nodiscard]] std::int64_t index(int head, int position) const {
    return head * tokens() + position - request_.stored_before;
  }
  [[nodiscard]] float* head_at(int head, int position) const {
    return heads_.as<float>() + index(head, position) * kSize;
  }

  [[nodiscard]] float* stored_key(int key_head, int position) const {
    return head_at(call_.key_heads + key_head, position);
  }

  // For a head of qkv.
  void prepare(int head) {
    const int value_head = head - call_.value_of(0);
    float scale = 1;
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      std::ranges::copy(token_head(call_, request_, position, head), head_at(head, position));
      if (value_head < 0) continue;
      const auto [alpha, beta] = token_gates(call_, request_, position, value_head);
      scale *= alpha;
      gates_[index(value_head, position)] = {beta, scale};
      if (ends_quad(position)) scale = 1;
    }
  }

  // For a head of queries or keys.
  SAMEBITS_CPU_CLONES void prepare_overlaps(int head) {
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      for (int earlier = position / kQuad * kQuad; earlier <= position; ++earlier) {
        overlaps_[index(head, position)][earlier % kQuad] =
            sum_of_products(head_at(head, position), stored_key(head % call_.key_heads, earlier));
      }
    }
  }

  SAMEBITS_CPU_CLONES void recur(int head, int first_column) const {
    std::array<Row, kSize> matrix{};
    const auto with_stored = [&](const auto& visit) {
      for (int column = 0; column < kColumns; ++column) {
        float* stored = call_.stored_column(request_.slot, head, first_column + column);
        for (int row = 0; row < kSize; ++row) visit(matrix[row][column], stored[place_in_quads(row)]);
      }
    };
    const auto matrix_row = [&](int row) { return matrix[row].data(); };
    if (request_.stored_before > 0) with_stored([](float& own, float stored) { own = stored; });

    std::array<Four, kColumns> changes{};
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      const int token = position % kQuad;
      // With the matrix as it would be after the quad's first `count` tokens.
      const auto sums_with = [&](int vectors, int count) {
        Row sums = head_sum<kColumns>(matrix_row, head_at(vectors, position));
        const Four& overlaps = overlaps_[index(vectors, position)];
        for (int i = 0; i < kColumns; ++i)
          sums[i] = caught_up(sums[i], overlaps.data(), changes[i].data(), count);
        return sums;
      };
      const auto [beta, scale] = gates_[index(head, position)];
      const float* value = head_at(call_.value_of(head), position) + first_column;
      const float gain = beta / scale;
      const Row known = sums_with(call_.key_of(head), token);
      for (int i = 0; i < kColumns; ++i) changes[i][token] = std::fma(-beta, known[i], gain * value[i]);
      if (position >= request_.first) {
        const Row read = sums_with(call_.query_of(head), token + 1);
        float* mixed = call_.mixed_head(request_.row_of(position), head) + first_column;
        for (int i = 0; i < kColumns; ++i) mixed[i] = read[i] * scale;
      }
      if (!ends_quad(position)) continue;
      for (int j = 0; j < kQuad; ++j) {
        Row change;
        for (int i = 0; i < kColumns; ++i) change[i] = changes[i][j];
        // A product with 1 changes nothing.
        add_change(matrix, stored_key(call_.query_of(head), position - token + j), change,
                   ends_quad(j) ? scale : 1.0F);
      }
      if (position + 1 == request_.stored_after) {
        with_stored([](float own, float& stored) { stored = narrow<float>(own); });
      }
    }
  }

  static void add_change(std::array<Row, kSize>& matrix, const float* key, const Row& change, float scale) {
    for (int row = 0; row < kSize; ++row) {
      const float weight = key[row];
      for (int i = 0; i < kColumns; ++i) matrix[row][i] = std::fma(weight, change[i], matrix[row][i]) * scale;
    }
  }

  const NetCall& call_;
  Request request_;
  Tensor heads_;                // [heads of qkv, tokens, 128], convolved and normalised.
  std::vector<Gates> gates_;    // [value heads, tokens]
  std::vector<Four> overlaps_;  // [heads of queries and keys, tokens], with the quad's keys so far.
};

}  // namespace

void recur_in_quads(const NetCall& call, const Request& request) { Recurrence(call, request).run(); }

}  // namespace samebits::deltanet
