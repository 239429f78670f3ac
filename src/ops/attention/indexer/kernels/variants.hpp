// The schedules of scoring, which are the variants of both IndexScores and IndexSelect.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "core/kernel_set.hpp"
#include "core/power_of_two.hpp"
#include "core/tuning_key.hpp"
#include "core/variant.hpp"
#include "ops/attention/indexer/op.hpp"

namespace samebits::indexer {

struct Schedule {
  std::string_view name;
  int rows;                // Of one request, which share a block's keys.
  int blocks_per_sm;       // In the grid. More than fit at once even out requests of different lengths.
  Sets sets = Sets::both;  // Hopper's own are on wgmma, and the others on mma.sync.
};

inline constexpr std::array kSchedules{
    Schedule{"mma4_x4", 4, 4},
    Schedule{"mma4_x2", 4, 2},
    Schedule{"mma4_x16", 4, 16},
    Schedule{"mma16_x8", 16, 8, Sets::portable},
    Schedule{"mma16_x2", 16, 2, Sets::portable},
    Schedule{"wgmma16_x3", 16, 3, Sets::hopper},
    Schedule{"wgmma64_x2", 64, 2, Sets::hopper},
    Schedule{"wgmma64_x8", 64, 8, Sets::hopper},
};

// Runs the schedule that Launch::variant names. Only linked in a CUDA build.
void launch_scores(const ScoreCall& call, const Launch& launch);

template <class Op>
constexpr auto variant_for_each_schedule(Variant<Op> variant) {
  std::array<Variant<Op>, kSchedules.size()> variants{};
  std::ranges::transform(kSchedules, variants.begin(), [&](const Schedule& schedule) {
    variant.name = schedule.name;
    return only_in(schedule.sets, variant);
  });
  return variants;
}

// Lengths and batches change at every step, so a shape stands for all those up to a power of two.
template <class Op>
TuningKey scoring_key(const Op& op) {
  return {Op::kName,
          op.q.shape[0],
          {{{"context", power_of_two(op.max_kv_length)},
            {"requests", power_of_two(op.kv_last_page_len.shape[0])}}}};
}

// For shapes that were not swept: the tallest tile that the average request fills. It rests on no timing.
template <class Op>
std::string_view tallest_filled_schedule(const Op& op) {
  const std::int64_t rows = op.q.shape[0] / std::max<std::int64_t>(op.kv_last_page_len.shape[0], 1);
  const Sets absent = is_portable(op.q.device) ? Sets::hopper : Sets::portable;
  const Schedule* chosen = kSchedules.data();
  for (const Schedule& schedule : kSchedules) {
    if (schedule.sets != absent && schedule.rows > chosen->rows && schedule.rows <= rows) chosen = &schedule;
  }
  return chosen->name;
}

}  // namespace samebits::indexer
