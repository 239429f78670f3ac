// How far each stage of a mixture-of-experts layer can be from float64.
#include <algorithm>
#include <cmath>

#include "families/moe/moe_tokens.hpp"
#include "reference/activation.hpp"
#include "reference/moe.hpp"

namespace samebits::contract {
namespace {

using Values = std::vector<double>;

Expectation zeros(std::string operand, std::size_t count) {
  return {std::move(operand), Values(count), Values(count)};
}

// The routes of each piece of each expert.
std::vector<std::vector<std::int64_t>> routes_by_expert(const MoeShape& shape, const TensorView& ids) {
  std::vector<std::vector<std::int64_t>> routes(shape.experts * shape.pieces);
  for (std::int64_t route = 0; route < ids.elements() * shape.pieces; ++route) {
    const std::int32_t id = ids.as<std::int32_t>()[route / shape.pieces];
    if (id >= 0 && id < shape.experts)
      routes[std::int64_t{id} * shape.pieces + route % shape.pieces].push_back(route);
  }
  return routes;
}

// The first `width` values of row routes[i] / routes_per_row, for each i.
Tensor gather(const TensorView& source, const std::vector<std::int64_t>& routes, std::int64_t routes_per_row,
              std::int64_t width) {
  Tensor rows(source.dtype, {std::ssize(routes), width});
  const TensorView flat = source.reshape({source.elements() / source.shape[-1], source.shape[-1]});
  for (std::int64_t i = 0; i < std::ssize(routes); ++i)
    copy(flat.slice(0, routes[i] / routes_per_row, 1).slice(1, 0, width), rows.view().slice(0, i, 1));
  return rows;
}

// Returns the width of the rows.
std::int64_t scatter(const Expectation& rows, const std::vector<std::int64_t>& routes, std::int64_t stride,
                     std::int64_t first_column, Expectation& target) {
  const std::int64_t width = std::ssize(rows.exact) / std::ssize(routes);
  for (std::int64_t i = 0; i < std::ssize(routes); ++i) {
    std::copy_n(&rows.exact[i * width], width, &target.exact[routes[i] * stride + first_column]);
    std::copy_n(&rows.bound[i * width], width, &target.bound[routes[i] * stride + first_column]);
  }
  return width;
}

Expectation activation_of(const Activation& activation, const Values& fc1, std::size_t width) {
  Expectation result = zeros("activated", fc1.size() / 2);
  for (std::size_t i = 0; i < result.exact.size(); ++i) {
    const std::size_t gate = i / width * 2 * width + i % width;
    result.exact[i] = reference::activate(activation, fc1[gate], fc1[gate + width]);
    result.bound[i] = reference::activation_bound(activation, fc1[gate], fc1[gate + width]);
  }
  return result;
}

}  // namespace

Expectation sum_of_routes(const MoeShape& shape, const MoeTokens& tokens, const Values& fc2) {
  constexpr int kSigmoidRoundoffs = 5;
  const Values ids = values_of(tokens.ids);
  const Values weights = values_of(tokens.weights);
  const Values shared = tokens.shared ? values_of(*tokens.shared) : Values();
  const Values gates = tokens.shared_gate ? values_of(*tokens.shared_gate) : Values();
  const std::int64_t slots = shape.top * shape.pieces;
  Expectation result{"out"};
  for (std::int64_t token = 0; token < shape.tokens; ++token) {
    std::vector<reference::WeightedRow> rows;
    for (std::int64_t route = token * slots; route < (token + 1) * slots; ++route) {
      const double id = ids[route / shape.pieces];
      if (id >= 0 && id < static_cast<double>(shape.experts))
        rows.push_back({weights[route / shape.pieces], &fc2[route * shape.hidden]});
    }
    if (!shared.empty())
      rows.push_back(
          {gates.empty() ? 1 : reference::shared_expert_weight(gates[token]), &shared[token * shape.hidden]});
    for (std::int64_t column = 0; column < shape.hidden; ++column) {
      double magnitude = 0;
      for (const reference::WeightedRow& row : rows) magnitude += std::abs(row.weight * row.values[column]);
      result.exact.push_back(reference::weighted_sum(rows, column));
      result.bound.push_back(static_cast<double>(rows.size() + kSigmoidRoundoffs) * kF32Roundoff * magnitude);
    }
  }
  return result;
}

std::vector<Expectation> moe_expectations(const MoeShape& shape, const Views& views,
                                          const ExpertReference& experts) {
  const std::int64_t slots = shape.top * shape.pieces;
  const Tensor out(shape.out, {shape.tokens, shape.hidden});
  const Tensor twin_fc1(DType::f32, {shape.tokens, slots, 2 * shape.intermediate});
  const Tensor twin_activated(DType::f32, {shape.tokens, slots, shape.intermediate});
  const Tensor twin_fc2(DType::f32, {shape.tokens, slots, shape.hidden});
  MoeTokens tokens = bind_tokens(shape, views);
  const bool has_results = tokens.captures.fc2.value_or(tokens.out).data != nullptr;
  const MoeCaptures results = tokens.captures;
  if (has_results && !shape.captures) return {};
  tokens.out = out;
  tokens.captures = {twin_fc1, twin_activated, twin_fc2};
  if (has_results) {
    copy(*results.fc1, twin_fc1);
    copy(*results.activated, twin_activated);
    copy(*results.fc2, twin_fc2);
  } else {
    experts.run_twin(tokens);
  }
  const Expectation sum = sum_of_routes(shape, tokens, values_of(twin_fc2));
  if (!shape.captures) return {sum};

  Expectation fc1 = zeros("fc1", twin_fc1.view().elements());
  Expectation fc2 = zeros("fc2", twin_fc2.view().elements());
  const auto by_expert = routes_by_expert(shape, tokens.ids);
  for (int expert = 0; expert < std::ssize(by_expert); ++expert) {
    const std::vector<std::int64_t>& routes = by_expert[expert];
    if (routes.empty()) continue;
    const Tensor x = gather(tokens.x, routes, slots, shape.hidden);
    scatter(experts.linear(expert, 0, x), routes, 2 * shape.intermediate, 0, fc1);
    const std::int64_t width =
        scatter(experts.linear(expert, 1, x), routes, 2 * shape.intermediate, shape.intermediate, fc1);
    scatter(experts.linear(expert, 2, gather(twin_activated, routes, 1, width)), routes, shape.hidden, 0,
            fc2);
  }
  return {fc1, activation_of(tokens.activation, values_of(twin_fc1), shape.intermediate), fc2, sum};
}

}  // namespace samebits::contract
