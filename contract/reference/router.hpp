// The routers in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "samebits/router.hpp"

namespace samebits::reference {

struct Router {
  int chosen = 1;
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;
  double scale = 1;
  int groups = 1;
  int top_groups = 1;
  std::vector<double> bias;  // Empty: none.
};

struct Routes {
  std::vector<int> ids;
  std::vector<double> weights;
};

// The `count` of `indices` with the largest values. They must be ascending, so that ties go to the lowest.
inline std::vector<int> largest(std::vector<int> indices, const std::vector<double>& values, int count) {
  std::ranges::stable_sort(indices, std::greater(), [&](int index) { return values[index]; });
  indices.resize(count);
  return indices;
}

inline std::vector<int> first_indices(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

inline std::vector<double> router_scores(Scoring scoring, std::vector<double> row) {
  const double top = std::ranges::max(row);
  double sum = 0;
  for (const double x : row) sum += std::exp(x - top);
  for (double& x : row) {
    if (scoring == Scoring::softmax) x = std::exp(x - top) / sum;
    if (scoring == Scoring::sigmoid) x = 1 / (1 + std::exp(-x));
    if (scoring == Scoring::sqrt_softplus) x = std::sqrt(x > 40 ? x : std::log1p(std::exp(x)));
  }
  return row;
}

inline std::vector<int> choose_experts(const Router& router, const std::vector<double>& values) {
  const int size = static_cast<int>(values.size()) / router.groups;
  std::vector<double> of_groups;
  for (auto first = values.begin(); first != values.end(); first += size) {
    std::vector<double> group(first, first + size);
    std::ranges::sort(group, std::greater());
    of_groups.push_back(group[0] + (router.bias.empty() || size == 1 ? 0 : group[1]));
  }
  const std::vector<int> open = largest(first_indices(router.groups), of_groups, router.top_groups);
  std::vector<int> experts = first_indices(static_cast<int>(values.size()));
  std::erase_if(experts, [&](int expert) { return std::ranges::count(open, expert / size) == 0; });
  return largest(experts, values, router.chosen);
}

// `hashed` gives the experts in place of a choice, with -1 for none.
inline Routes route(const Router& router, const std::vector<double>& logits,
                    const std::vector<int>& hashed = {}) {
  if (std::ranges::any_of(logits, [](double x) { return std::isnan(x); }) ||
      std::isinf(std::ranges::max(logits)))
    return {first_indices(router.chosen), std::vector<double>(router.chosen)};
  const std::vector<double> scores = router_scores(router.scoring, logits);
  std::vector<double> values = logits;
  for (std::size_t e = 0; e < router.bias.size(); ++e) values[e] = scores[e] + router.bias[e];
  Routes routes{hashed.empty() ? choose_experts(router, values) : hashed};
  for (const int id : routes.ids) routes.weights.push_back(id < 0 ? 0 : scores[id]);
  const double sum = std::accumulate(routes.weights.begin(), routes.weights.end(), 1e-20);
  for (double& weight : routes.weights) weight *= router.scale / (router.renormalize ? sum : 1);
  return routes;
}

// The relative error that the f32 order may have in each of these weights. See docs/orders/router.md.
inline double route_bound(const Router& router, const std::vector<double>& logits, const Routes& routes) {
  const double top = std::ranges::max(logits);
  double spread = 0;
  for (const int id : routes.ids) {
    if (router.scoring == Scoring::softmax && id >= 0 && std::isfinite(top - logits[id]))
      spread = std::max(spread, top - logits[id]);
  }
  return (24 + 2 * spread) * 0x1p-24;
}

}  // namespace samebits::reference
