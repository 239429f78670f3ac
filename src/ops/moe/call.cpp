#include "ops/moe/call.hpp"

#include <array>
#include <utility>
#include <vector>

#include "core/check.hpp"
#include "ops/rowwise/activation/op.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits::moe {
namespace {

using Named = std::pair<std::string_view, const TensorView*>;

std::vector<Named> written_by(const MoeTokens& tokens) {
  std::vector<Named> written{{"out", &tokens.out}};
  const auto& [fc1, activated, fc2] = tokens.captures;
  if (fc1) written.emplace_back("captures.fc1", &*fc1);
  if (activated) written.emplace_back("captures.activated", &*activated);
  if (fc2) written.emplace_back("captures.fc2", &*fc2);
  return written;
}

}  // namespace

void check_tokens(Checker& check, const MoeTokens& tokens, const Sizes& sizes) {
  check.require(sizes.experts >= 1 && sizes.experts <= kMaxExperts, "there must be 1 to {} experts, not {}",
                kMaxExperts, sizes.experts);
  check.require(tokens.capacity >= 1 && tokens.capacity <= kMaxCapacity,
                "capacity must be from 1 to {}, not {}", kMaxCapacity, tokens.capacity);
  check_activation(check, tokens.activation);
  const Argument x = check.tensor("x", tokens.x).dtype(kFloatTypes).rank(2).matrix();
  const std::int64_t rows = tokens.x.shape[0];
  x.shape({rows, sizes.hidden});
  const Argument ids = check.tensor("ids", tokens.ids).dtype(DType::i32).rank(2).matrix();
  const std::int64_t k = tokens.ids.shape[1];
  check.require(k >= 1 && k <= kMaxExpertsPerToken, "ids must have 1 to {} columns, not {}",
                kMaxExpertsPerToken, k);
  ids.shape({rows, k});
  check.tensor("weights", tokens.weights).dtype(DType::f32).shape({rows, k}).matrix();
  check.tensor("out", tokens.out).dtype(kFloatTypes).shape(tokens.x.shape).matrix();
  check.require(tokens.shared || !tokens.shared_gate, "shared_gate needs shared");
  if (tokens.shared) check.tensor("shared", *tokens.shared).dtype(kFloatTypes).shape(tokens.x.shape).matrix();
  if (tokens.shared_gate)
    check.tensor("shared_gate", *tokens.shared_gate).dtype(kFloatTypes).shape({rows, 1}).matrix();

  const auto capture = [&](std::string_view name, const std::optional<TensorView>& view, std::int64_t width) {
    if (view) check.tensor(name, *view).dtype(DType::f32).shape({rows, k * sizes.pieces, width}).packed();
  };
  capture("captures.fc1", tokens.captures.fc1, 2 * sizes.intermediate);
  capture("captures.activated", tokens.captures.activated, sizes.intermediate);
  capture("captures.fc2", tokens.captures.fc2, sizes.hidden);

  const std::vector<Named> written = written_by(tokens);
  for (std::size_t i = 1; i < written.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j)
      check.tensor(written[i].first, *written[i].second).apart_from(written[j].first, *written[j].second);
  }
  check_unwritten(check, tokens, "x", tokens.x);
  check_unwritten(check, tokens, "ids", tokens.ids);
  check_unwritten(check, tokens, "weights", tokens.weights);
  if (tokens.shared && !same_view(*tokens.shared, tokens.out))
    check_unwritten(check, tokens, "shared", *tokens.shared);
  if (tokens.shared_gate) check_unwritten(check, tokens, "shared_gate", *tokens.shared_gate);
}

void check_unwritten(Checker& check, const MoeTokens& tokens, std::string_view name,
                     const TensorView& weight) {
  for (const auto& [written_name, view] : written_by(tokens))
    check.tensor(written_name, *view).apart_from(name, weight);
}

TuningKey key_of(std::string_view op, const MoeTokens& tokens, const Sizes& sizes) {
  return {op,
          std::min(tokens.x.shape[0], tokens.capacity),
          {{{"h", sizes.hidden},
            {"i", sizes.intermediate},
            {"e", sizes.experts * sizes.pieces},
            {"top", tokens.ids.shape[1] * sizes.pieces}}}};
}

Call Call::part(std::int64_t first_token, std::int64_t count) const {
  Call result = *this;
  const auto cut = [&](Matrix& matrix, int rows_per_token) {
    if (matrix.data != nullptr) matrix.data = matrix.row(first_token * rows_per_token);
    matrix.rows = count * rows_per_token;
  };
  for (Matrix* matrix :
       {&result.x, &result.ids, &result.weights, &result.out, &result.shared, &result.shared_gate})
    cut(*matrix, 1);
  for (Matrix* matrix : {&result.fc1, &result.activated, &result.fc2}) cut(*matrix, slots.value);
  return result;
}

Call call_of(const MoeTokens& tokens, const Sizes& sizes) {
  const auto if_given = [](const std::optional<TensorView>& view) {
    return view ? as_matrix(*view) : Matrix{};
  };
  return {.x = as_matrix(tokens.x),
          .ids = as_matrix(tokens.ids),
          .weights = as_matrix(tokens.weights),
          .out = as_matrix(tokens.out),
          .shared = if_given(tokens.shared),
          .shared_gate = if_given(tokens.shared_gate),
          .fc1 = if_given(tokens.captures.fc1),
          .activated = if_given(tokens.captures.activated),
          .fc2 = if_given(tokens.captures.fc2),
          .activation = tokens.activation,
          .slots = Divisor::of(static_cast<int>(tokens.ids.shape[1]) * sizes.pieces),
          .pieces = Divisor::of(sizes.pieces),
          .whole_experts = static_cast<int>(sizes.experts),
          .capacity = static_cast<int>(tokens.capacity)};
}

}  // namespace samebits::moe
