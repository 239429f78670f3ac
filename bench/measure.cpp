#include "bench/measure.hpp"

namespace samebits::bench {
namespace {

constexpr double kGraphUs = 1000;
constexpr double kTrialUs = 150;
constexpr int kReplays = 9;
constexpr int kTrialReplays = 3;
// An H100 slows by up to a tenth when timings follow each other, and the peers were timed in short bursts.
constexpr std::chrono::milliseconds kRest{20};
// Long launches reach the power limit, from which the card takes longer to recover.
constexpr double kLongLaunchUs = 25;
constexpr std::chrono::milliseconds kLongRest{100};

// Short trials find the fastest candidate, and how many of its launches fill a graph.
Timing time_fastest(Timer& timer, const Problem& problem, std::vector<Workload> candidates) {
  for (Workload& candidate : candidates)
    candidate.launches = problem.rotation.launches(kTrialUs, problem.work.limit_us());
  const std::vector<Timing> trials = timer.time(candidates, kTrialReplays, {});
  const auto best = std::ranges::min_element(trials, {}, &Timing::us);
  Workload& fastest = candidates[best - trials.begin()];
  fastest.launches = problem.rotation.launches(kGraphUs, best->us);
  return timer.time({&fastest, 1}, kReplays, best->us > kLongLaunchUs ? kLongRest : kRest)[0];
}

}  // namespace

Measurement measure(Timer& timer, const Case& which, const Problem& problem, std::string_view variant) {
  Measurement result{which.family, which.name, variant.empty() ? problem.default_variant : variant,
                     problem.work};
  problem.outputs.reset(nullptr);
  problem.launch(0, variant, nullptr);
  synchronize(problem.outputs.written[0].device);
  if (!problem.matches_twin()) return result;
  result.timing = time_fastest(timer, problem, {problem.workload(variant, 1)});

  if (!problem.controls) return result;
  std::vector<Workload> controls;
  for (const Launcher& launcher : problem.controls())
    controls.push_back({"cuBLASLt", launcher, 1, problem.rotation.flush_l2});
  if (!controls.empty()) result.control_us = time_fastest(timer, problem, controls).us;
  return result;
}

}  // namespace samebits::bench
