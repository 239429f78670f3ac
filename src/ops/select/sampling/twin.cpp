#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "ops/select/sampling/op.hpp"
#include "ops/select/sampling/order.hpp"

namespace samebits::sampling {
namespace {

using Row = std::span<const float>;

// On ranks, since compilers vectorise the maxima of integers but not those of floats.
SAMEBITS_CPU_CLONES Rank best_rank(Row row) {
  Rank best = 0;
  for (const float logit : row) best = std::max(best, rank_of(logit));
  return best;
}

SAMEBITS_CPU_CLONES Mass mass_of(Row row, const Softmax softmax) {
  Mass total = 0;
  for (const float logit : row) total += softmax.mass(logit);
  return total;
}

SAMEBITS_CPU_CLONES Mass mass_of_keys(std::span<const Key> keys, const Softmax softmax) {
  Mass total = 0;
  for (const Key key : keys) total += softmax.mass(logit_of(key));
  return total;
}

// Moves the best `count` to the front, with the worst of them last.
void bring_forward(std::span<Key> keys, std::size_t count) {
  std::ranges::nth_element(keys, keys.begin() + static_cast<std::ptrdiff_t>(count - 1), std::greater{});
}

// With the worst of them last.
std::vector<Key> best_keys(Row row, std::size_t count) {
  std::vector<Key> keys;
  Key bar = 0;
  const auto trim = [&] {
    bring_forward(keys, count);
    keys.resize(count);
    bar = keys.back();
  };
  for (std::size_t id = 0; id < row.size(); ++id) {
    const Key key = key_of(row[id], static_cast<int>(id));
    if (key < bar) continue;
    keys.push_back(key);
    if (keys.size() == 2 * count) trim();
  }
  trim();
  return keys;
}

// Leaves out tokens so light that a whole row of them would weigh no more than `spare`.
SAMEBITS_CPU_CLONES std::vector<Key> heavy_keys(Row row, const Softmax softmax, Mass spare) {
  const Mass light = spare / row.size();
  std::vector<Key> keys;
  for (std::size_t id = 0; id < row.size(); ++id) {
    if (softmax.mass(row[id]) > light) keys.push_back(key_of(row[id], static_cast<int>(id)));
  }
  return keys;
}

// The fewest of the best keys whose mass reaches the goal, by halving.
Kept nucleus(std::span<Key> keys, const Softmax& softmax, Mass goal) {
  Mass above = 0;
  while (keys.size() > 1) {
    const std::size_t half = keys.size() / 2;
    bring_forward(keys, half);
    const Mass through_half = above + mass_of_keys(keys.first(half), softmax);
    if (through_half >= goal) {
      keys = keys.first(half);
    } else {
      keys = keys.subspan(half);
      above = through_half;
    }
  }
  return {keys.front(), above + mass_of_keys(keys, softmax)};
}

Kept keep(Row row, const Softmax& softmax, const Settings& asked) {
  std::vector<Key> keys;
  if (asked.has_top_k()) keys = best_keys(row, asked.top_k);
  const Kept all =
      keys.empty() ? Kept{0, mass_of(row, softmax)} : Kept{keys.back(), mass_of_keys(keys, softmax)};
  if (!asked.has_top_p()) return all;
  const Mass goal = softmax.nucleus_mass(all.mass, asked.top_p);
  if (keys.empty()) keys = heavy_keys(row, softmax, all.mass - goal);
  return nucleus(keys, softmax, goal);
}

SAMEBITS_CPU_CLONES int draw(Row row, const Softmax softmax, const Noise noise, Key least, int best_id) {
  const auto draw_of = [&](int id) { return Draw{softmax.score(row[id], noise.gumbel(id)), id}; };
  Draw winner = draw_of(best_id);
  CoarseNoise coarse{};
  int vec = -1;
  for (int id = 0; id < static_cast<int>(row.size()); ++id) {
    if (key_of(row[id], id) < least) continue;
    if (vec != id / kCoarseTokens) {
      vec = id / kCoarseTokens;
      coarse = noise.coarse(vec);
    }
    if (softmax.may_reach(static_cast<float>(winner.score), row[id], coarse.of(id % kCoarseTokens))) {
      winner.offer(draw_of(id));
    }
  }
  return winner.id;
}

Outcome choose(Row row, const Settings& asked) {
  const float best = value_of(best_rank(row));  // NaN if the row has one.
  if (!std::isfinite(best)) {
    BestLogit greedy;
    for (int id = 0; id < asked.vocabulary; ++id) greedy.offer(row[id], id);
    return {.id = greedy.index, .has_distribution = false};
  }
  const auto best_id = static_cast<int>(std::ranges::find(row, best) - row.begin());
  const float second = value_of(
      std::max({best_rank(row.first(best_id)), best_rank(row.subspan(best_id + 1)), rank_of(-kInfinity)}));
  Outcome outcome{best_id, true, best, second, mass_of(row, Softmax(best, second, 1))};
  if (asked.draws()) {
    const Softmax softmax(best, second, asked.temperature);
    outcome.kept = keep(row, softmax, asked);
    outcome.id = draw(row, softmax, asked.noise, outcome.kept.least, best_id);
  }
  return outcome;
}

}  // namespace

Mass row_mass(Row row, const Softmax& softmax) { return mass_of(row, softmax); }

void sample_row(const Call& call, std::int64_t row) {
  const Settings asked = call.settings(row);
  const Outcome outcome = choose(Row(call.logits.row<float>(row), asked.vocabulary), asked);
  for (const int column : {0, 1}) call.write(row, column, asked, outcome);
}

}  // namespace samebits::sampling
