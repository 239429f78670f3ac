#include "bench/sweep.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <set>

namespace samebits::bench {
namespace {

// Building a graph takes the host about as long as a small kernel takes the GPU, so screening graphs are
// short.
constexpr double kScreeningUs = 130;
constexpr double kLatencyUs = 3;
constexpr int kMaxScreeningLaunches = 12;

constexpr double kFinalistMargin = 1.15;
constexpr std::size_t kMaxFinalists = 6;
constexpr double kFinalUs = 400;
constexpr int kFinalReplays = 5;

// Work like this reaches the power limit within milliseconds, and the clock then decides the ranking. Each
// finalist is timed alone, after a rest.
constexpr double kHeavyUs = 25;
constexpr double kHeavyFlopsPerUs = 4e8;
constexpr std::chrono::milliseconds kRest{15};

constexpr double kNoisySpread = 0.03;
constexpr std::size_t kMaxRepeated = 3;
constexpr int kRepeatReplays = 9;

double time_of(const VariantTiming& one) { return one.timing.us; }

std::string brief(double us) { return fmt::format("{:.{}f}", us, us < 100 ? 2 : 0); }

// The checksum of more than half of the variants that ran.
std::optional<std::uint64_t> common_checksum(const std::vector<Screening>& results) {
  std::vector<std::uint64_t> checksums;
  for (const Screening& result : results) {
    if (result.failure.empty()) checksums.push_back(result.checksum);
  }
  for (const std::uint64_t checksum : checksums) {
    if (2 * std::ranges::count(checksums, checksum) > std::ssize(checksums)) return checksum;
  }
  return std::nullopt;
}

void screen(Timer& timer, const Problem& problem, SweptCase& swept) {
  const auto wanted = static_cast<int>(std::lround(kScreeningUs / (problem.work.limit_us() + kLatencyUs)));
  swept.screening_launches = std::clamp(wanted, 1, kMaxScreeningLaunches);
  std::vector<Workload> workloads;
  workloads.reserve(problem.variants.size());
  for (const std::string_view variant : problem.variants)
    workloads.push_back(problem.workload(variant, swept.screening_launches));
  const std::vector<Screening> results = timer.screen(workloads, problem.outputs);
  const std::optional<std::uint64_t> common = common_checksum(results);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].failure.empty()) {
      swept.failures.push_back(fmt::format("{}: {}", problem.variants[i], results[i].failure));
    } else if (results[i].checksum != common) {
      swept.failures.push_back(fmt::format("{}: its checksum, {:016x}, is not that of most variants",
                                           problem.variants[i], results[i].checksum));
    } else {
      swept.screened.push_back({problem.variants[i], {results[i].us}});
    }
  }
}

// Times the first `most` of `ranked` afresh, and ranks them again.
std::vector<VariantTiming> contest(Timer& timer, const Problem& problem, std::vector<VariantTiming> ranked,
                                   std::size_t most, int replays) {
  ranked.resize(std::min(ranked.size(), most));
  const int launches = problem.rotation.launches(kFinalUs, time_of(ranked[0]));
  std::vector<Workload> workloads;
  workloads.reserve(ranked.size());
  for (const VariantTiming& one : ranked) workloads.push_back(problem.workload(one.variant, launches));
  if (time_of(ranked[0]) > kHeavyUs && problem.work.flops > kHeavyFlopsPerUs * time_of(ranked[0])) {
    for (std::size_t i = 0; i < ranked.size(); ++i)
      ranked[i].timing = timer.time({&workloads[i], 1}, replays, kRest)[0];
  } else {
    const std::vector<Timing> timings = timer.time(workloads, replays, {});
    for (std::size_t i = 0; i < ranked.size(); ++i) ranked[i].timing = timings[i];
  }
  std::ranges::stable_sort(ranked, {}, time_of);
  return ranked;
}

// Noise matters in the winner, and in any variant that it could have kept from winning.
bool is_noisy(const std::vector<VariantTiming>& ranked) {
  return std::ranges::any_of(ranked, [&](const VariantTiming& one) {
    return one.timing.spread > kNoisySpread && one.timing.us * (1 - one.timing.spread) <= time_of(ranked[0]);
  });
}

}  // namespace

std::string_view to_string(Noise noise) {
  if (noise == Noise::quiet) return "quiet";
  return noise == Noise::repeated ? "repeated" : "noisy";
}

SweptCase sweep(Timer& timer, const std::string& name, const Problem& problem) {
  SweptCase swept{name, problem.key};
  screen(timer, problem, swept);
  if (swept.screened.empty()) return swept;
  std::vector<VariantTiming> near = swept.screened;
  std::ranges::stable_sort(near, {}, time_of);
  const double limit = kFinalistMargin * time_of(near[0]);
  std::erase_if(near, [&](const VariantTiming& one) { return time_of(one) > limit; });
  swept.finalists = contest(timer, problem, near, kMaxFinalists, kFinalReplays);
  if (is_noisy(swept.finalists)) {
    swept.finalists = contest(timer, problem, swept.finalists, kMaxRepeated, kRepeatReplays);
    swept.noise = is_noisy(swept.finalists) ? Noise::noisy : Noise::repeated;
  }
  return swept;
}

CaseTable::Row SweptCase::row() const {
  std::vector<std::string> others;
  for (std::size_t i = 1; i < finalists.size(); ++i)
    others.push_back(fmt::format("{}={}", finalists[i].variant, brief(time_of(finalists[i]))));
  const bool won = !finalists.empty();
  CaseTable::Row cells{{"case", name},
                       {"winner", std::string(won ? finalists[0].variant : "")},
                       {"us", won ? brief(time_of(finalists[0])) : ""},
                       {"spread", won ? fmt::format("{:.3f}", finalists[0].timing.spread) : ""},
                       {"noise", std::string(to_string(noise))},
                       {"runners_up", fmt::format("{}", fmt::join(others, " "))},
                       {"screening_launches", std::to_string(screening_launches)}};
  for (const VariantTiming& one : screened) cells.emplace_back(one.variant, brief(time_of(one)));
  return cells;
}

std::vector<Case> cases_to_sweep(const std::vector<Case>& cases, const std::string& filter,
                                 const TuningTable& table, Pools& pools) {
  std::vector<Case> matched = matching(cases, filter);
  if (matched.size() == cases.size()) return matched;
  std::set<std::string> names;
  TuningTable lacking("");
  for (const Case& one : matched) {
    names.insert(one.name);
    const std::optional<TuningKey> key = one.set_up(pools).key;
    if (key && !table.has_shape(*key)) lacking.set(*key, "");
  }
  std::vector<Case> chosen;
  std::ranges::copy_if(cases, std::back_inserter(chosen), [&](const Case& one) {
    if (names.contains(one.name)) return true;
    const std::optional<TuningKey> key = one.set_up(pools).key;
    return key && lacking.has_shape(*key);
  });
  return chosen;
}

std::vector<NeverWins> never_winning(std::span<const SweptCase> swept) {
  using Id = std::pair<std::string_view, std::string_view>;
  std::set<Id> winners;
  std::map<Id, NeverWins> nearest;
  for (const SweptCase& one : swept) {
    if (one.finalists.empty() || !one.key) continue;
    winners.emplace(one.key->op, one.finalists[0].variant);
    const double best_screened = time_of(std::ranges::min(one.screened, {}, time_of));
    for (const auto& [variant, timing] : one.screened) {
      const auto finalist = std::ranges::find(one.finalists, variant, &VariantTiming::variant);
      const double ratio = finalist != one.finalists.end() ? time_of(*finalist) / time_of(one.finalists[0])
                                                           : timing.us / best_screened;
      NeverWins& known = nearest[{one.key->op, variant}];
      if (known.nearest_case.empty() || ratio < known.nearest)
        known = {one.key->op, variant, ratio, one.name};
    }
  }
  std::vector<NeverWins> losers;
  for (const auto& [id, loser] : nearest) {
    if (!winners.contains(id)) losers.push_back(loser);
  }
  return losers;
}

}  // namespace samebits::bench
