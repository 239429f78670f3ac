// The router on a CPU: a plain sort of exact keys.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

#include "core/parallel.hpp"
#include "ops/moe/router/op.hpp"
#include "ops/moe/router/order.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits::router {
namespace {

template <class T>
using PerExpert = std::array<T, Route::kMaxExperts>;

// Neighbours first, then neighbouring pairs, and so on.
float tree_sum(std::span<const float> terms) {
  if (terms.size() == 1) return terms[0];
  const std::size_t half = std::bit_ceil(terms.size()) / 2;
  return tree_sum(terms.first(half)) + tree_sum(terms.subspan(half));
}

// Its first `count` entries are the indices of the highest ranks, in order.
PerExpert<int> best_first(std::span<const Rank> ranks, int count) {
  PerExpert<int> order;
  const std::span used(order.data(), ranks.size());
  std::iota(used.begin(), used.end(), 0);
  std::ranges::partial_sort(used, used.begin() + count,
                            [&](int a, int b) { return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b; });
  return order;
}

void close_groups(const Call& call, std::span<Rank> ranks) {
  const auto members = [&](int group) {
    return ranks.subspan(group * call.group_size.value, call.group_size.value);
  };
  std::array<Rank, Route::kMaxGroups> group_ranks{};
  for (int group = 0; group < call.groups; ++group) {
    GroupBest best;
    for (const Rank rank : members(group)) best.offer(rank);
    group_ranks[group] = best.rank(call.bias != nullptr);
  }
  const PerExpert<int> order = best_first(std::span(group_ranks).first(call.groups), call.top_groups);
  for (int i = call.top_groups; i < call.groups; ++i) std::ranges::fill(members(order[i]), kClosed);
}

void route_row(const Call& call, int row) {
  const auto logit = [&](int expert) { return load_float(call.logits.row(row), call.logits.dtype, expert); };
  PerExpert<Rank> all_ranks;
  const std::span ranks(all_ranks.data(), call.experts);
  for (int e = 0; e < call.experts; ++e) ranks[e] = rank_of(logit(e));
  const float largest = value_of(std::ranges::max(ranks));
  const std::int32_t* hashed = call.is_hashed() ? call.hashed_ids(row) : nullptr;
  const bool is_padding = call.padding_flag(row) != 0 || (call.is_hashed() && hashed == nullptr);
  if (is_padding || !is_valid_row(largest)) {
    for (int slot = 0; slot < call.chosen; ++slot) call.slot(row, slot).store(is_padding ? -1 : slot, 0.0F);
    return;
  }

  const auto score = [&](int expert) { return score_of(call.scoring, logit(expert), largest); };
  float row_sum = 1;
  if (call.needs_row_sum()) {
    PerExpert<float> scores;
    for (int e = 0; e < call.experts; ++e) scores[e] = score(e);
    row_sum = tree_sum(std::span(scores).first(call.experts));
  }
  if (call.bias != nullptr) {
    for (int e = 0; e < call.experts; ++e)
      ranks[e] = biased_rank(call.scoring, score(e), row_sum, call.bias[e]);
  }
  if (call.closes_groups()) close_groups(call, ranks);

  PerExpert<int> ids = best_first(ranks, call.chosen);
  std::array<float, Route::kMaxChosen> scores{};
  for (int slot = 0; slot < call.chosen; ++slot) {
    if (hashed != nullptr) ids[slot] = call.expert_or_none(hashed[slot]);
    if (ids[slot] >= 0) scores[slot] = score(ids[slot]);
  }
  const float chosen_sum = tree_sum(scores);
  for (int slot = 0; slot < call.chosen; ++slot)
    call.slot(row, slot).store(ids[slot], weight_of(call, scores[slot], chosen_sum, row_sum));
}

}  // namespace

void run_twin(const Route& op) {
  const Call call = call_of(op);
  parallel_for(call.rows, rows_per_piece(call.experts), [&](std::int64_t first, std::int64_t end) {
    for (auto row = static_cast<int>(first); row < end; ++row) route_row(call, row);
  });
}

}  // namespace samebits::router
