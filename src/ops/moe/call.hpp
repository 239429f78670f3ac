// The part of a mixture-of-experts call that all formats share, as twins and kernels see it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string_view>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/tuning_key.hpp"
#include "samebits/moe.hpp"

namespace samebits {
class Checker;
}

namespace samebits::moe {

inline constexpr int kMaxPieces = 8;
inline constexpr std::int64_t kMaxCapacity = 1 << 16;

// Every format's variant for a few tokens. It can also choose among this many experts.
inline constexpr std::string_view kByRoute = "by_route";
inline constexpr int kMaxOwnChoices = 512;
// Beyond this, reading an expert again for each of its routes never pays.
inline constexpr int kFewTokens = 16;

struct Sizes {
  std::int64_t experts;
  std::int64_t hidden;  // Of x and out.
  std::int64_t intermediate;
  int pieces = 1;
};

// Checks everything in `tokens`, and the limits on `sizes`.
void check_tokens(Checker& check, const MoeTokens& tokens, const Sizes& sizes);

// Refuses a weight that shares memory with anything that the call writes.
void check_unwritten(Checker& check, const MoeTokens& tokens, std::string_view name,
                     const TensorView& weight);

TuningKey key_of(std::string_view op, const MoeTokens& tokens, const Sizes& sizes);

// Route r is slot r % slots of token r / slots. Each piece of an expert counts as an expert, with a slot of
// its own. A Matrix that the caller left out has null data.
struct Call {
  Matrix x;
  Matrix ids;
  Matrix weights;
  Matrix out;
  Matrix shared;
  Matrix shared_gate;
  Matrix fc1;  // These three have a row for each route.
  Matrix activated;
  Matrix fc2;
  Activation activation;
  Divisor slots;
  Divisor pieces;
  int whole_experts;
  int capacity;

  [[nodiscard]] SAMEBITS_HD int tokens() const { return static_cast<int>(x.rows); }
  [[nodiscard]] SAMEBITS_HD int experts() const { return whole_experts * pieces.value; }
  // Of the first part, which is the largest.
  [[nodiscard]] SAMEBITS_HD int routes() const {
    return (tokens() < capacity ? tokens() : capacity) * slots.value;
  }

  // Before or after the activation, which FC1 then cannot take on.
  [[nodiscard]] bool captures_fc1() const { return fc1.data != nullptr || activated.data != nullptr; }
  [[nodiscard]] bool is_few_tokens() const { return tokens() <= std::min(capacity, kFewTokens); }

  // -1 for a slot that is skipped.
  [[nodiscard]] SAMEBITS_HD int expert_in(int id, int slot) const {
    return id >= 0 && id < whole_experts ? (id - pieces.divide(slot)) * pieces.value + slot : -1;
  }
  [[nodiscard]] SAMEBITS_HD int expert_of(int token, int slot) const {
    return expert_in(ids.row<const std::int32_t>(token)[pieces.divide(slot)], slot);
  }
  [[nodiscard]] SAMEBITS_HD int expert_of(int route) const {
    const int token = slots.divide(route);
    return expert_of(token, route - token * slots.value);
  }
  [[nodiscard]] SAMEBITS_HD float weight_of(int token, int slot) const {
    return weights.row<const float>(token)[pieces.divide(slot)];
  }

  [[nodiscard]] Call part(std::int64_t first_token, std::int64_t count) const;

  // Calls visit(part) for runs of at most `capacity` tokens.
  template <class Visit>
  void for_each_part(const Visit& visit) const {
    for (std::int64_t first = 0; first < x.rows; first += capacity)
      visit(part(first, std::min<std::int64_t>(capacity, x.rows - first)));
  }
};

Call call_of(const MoeTokens& tokens, const Sizes& sizes);

// The CPU backend of every format's layer: its linear twin on each expert's rows, and the ordered sum.
enum class Projection : std::uint8_t { gate, up, down };

struct TwinExperts {
  std::function<std::int64_t(int expert)> intermediate;
  // x has the call's dtype for gate and up, and is f32 for down. `out` is f32.
  std::function<void(int expert, Projection, const TensorView& x, const TensorView& out)> linear;
};

void run_twin(const Call& call, const TwinExperts& experts);

// What indexes the rows of FC2.
enum class RowsBy : std::uint8_t { route, id };

// The ordered sum alone, for one part of a call.
void combine_twin(const Call& call, const Matrix& fc2, RowsBy rows_by);

}  // namespace samebits::moe
