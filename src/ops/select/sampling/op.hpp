// A checked Sample, as the twin and the kernels see it.
#pragma once

#include <cstdint>
#include <span>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "ops/select/sampling/order.hpp"
#include "samebits/sampling.hpp"

namespace samebits::sampling {

struct Settings {
  float temperature;
  int top_k;
  float top_p;
  Noise noise;
  int scored;
  int vocabulary;

  [[nodiscard]] SAMEBITS_HD bool draws() const { return temperature > 0; }
  [[nodiscard]] SAMEBITS_HD bool has_top_k() const { return draws() && top_k > 0 && top_k < vocabulary; }
  [[nodiscard]] SAMEBITS_HD bool has_top_p() const { return draws() && top_p < 1; }
  [[nodiscard]] SAMEBITS_HD bool cuts() const { return has_top_k() || has_top_p(); }
};

// What is known of a row once its token is chosen.
struct Outcome {
  int id;
  bool has_distribution;  // Without one, the rest is unused.
  float best;
  float second;
  Mass raw_mass;
  Kept kept;  // Unused for a greedy row.
};

struct Call {
  explicit Call(const Sample& op)
      : logits(as_matrix(op.logits)),
        temperatures(op.temperatures.as<float>()),
        top_k(op.top_k.as<std::int32_t>()),
        top_p(op.top_p.as<float>()),
        seeds(op.seeds.as<std::int64_t>()),
        positions(op.positions.as<std::int32_t>()),
        scored(op.scored ? op.scored->as<std::int32_t>() : nullptr),
        ids(op.ids.as<std::int32_t>()),
        logprobs(op.logprobs.as<float>()) {}

  [[nodiscard]] SAMEBITS_HD Settings settings(std::int64_t row) const {
    const Noise noise{static_cast<std::uint64_t>(seeds[row]), static_cast<std::uint32_t>(positions[row])};
    const int token = scored == nullptr ? -1 : scored[row];
    return {temperatures[row], top_k[row], top_p[row], noise, token, static_cast<int>(logits.columns)};
  }

  // Column 0 is the raw log-probability. The columns are independent, so two threads can share them.
  SAMEBITS_HD void write(std::int64_t row, int column, const Settings& asked, const Outcome& outcome) const {
    if (column == 0) ids[row] = outcome.id;
    logprobs[2 * row + column] = logprob(logits.row<float>(row), column == 0, asked, outcome);
  }

  Matrix logits;
  const float* temperatures;
  const std::int32_t* top_k;
  const float* top_p;
  const std::int64_t* seeds;
  const std::int32_t* positions;
  const std::int32_t* scored;  // May be null.
  std::int32_t* ids;
  float* logprobs;

 private:
  static SAMEBITS_HD float logprob(const float* row, bool raw, const Settings& asked,
                                   const Outcome& outcome) {
    const int token = asked.scored < 0 ? outcome.id : asked.scored;
    if (!outcome.has_distribution || token >= asked.vocabulary) return float_from_bits(kNanF32);
    if (!raw && !asked.draws()) return token == outcome.id ? 0 : -kInfinity;
    if (!raw && key_of(row[token], token) < outcome.kept.least) return -kInfinity;
    return Softmax(outcome.best, outcome.second, raw ? 1 : asked.temperature)
        .logprob(row[token], raw ? outcome.raw_mass : outcome.kept.mass);
  }
};

// On the CPU.
Mass row_mass(std::span<const float> row, const Softmax& softmax);
// The twin, for one row.
void sample_row(const Call& call, std::int64_t row);

}  // namespace samebits::sampling

namespace samebits {

std::span<const Variant<GreedyChoice>> greedy_choice_kernels();
std::span<const Variant<Sample>> sample_kernels();

}  // namespace samebits
