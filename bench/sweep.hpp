// Finding the fastest variant of a case, in little GPU time.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/cases.hpp"
#include "bench/csv.hpp"
#include "bench/timer.hpp"
#include "core/tuning_table.hpp"

namespace samebits::bench {

struct VariantTiming {
  std::string_view variant;
  Timing timing;
};

enum class Noise { quiet, repeated, noisy };  // A noisy row stayed so when it was repeated.

std::string_view to_string(Noise noise);

struct SweptCase {
  std::string name;
  std::optional<TuningKey> key;
  int screening_launches = 0;
  std::vector<VariantTiming> screened;   // Every variant that ran and gave the common checksum.
  std::vector<VariantTiming> finalists;  // The fastest first. None if most variants failed.
  Noise noise = Noise::quiet;
  std::vector<std::string> failures;

  // For the file of raw timings.
  [[nodiscard]] CaseTable::Row row() const;
};

SweptCase sweep(Timer& timer, const std::string& name, const Problem& problem);

// The cases that match `filter`. A shape that `table` lacks is taken at all its row counts, since a lone
// entry would cover rows that it was never timed at.
std::vector<Case> cases_to_sweep(const std::vector<Case>& cases, const std::string& filter,
                                 const TuningTable& table, Pools& pools);

struct NeverWins {
  std::string_view op;
  std::string_view variant;
  double nearest = 0;  // Its least time over the best one's.
  std::string nearest_case;
};

std::vector<NeverWins> never_winning(std::span<const SweptCase> swept);

}  // namespace samebits::bench
