#include "samebits/divergence.hpp"

#include <algorithm>
#include <limits>
#include <numbers>

#include "core/check.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "core/portable.hpp"
#include "numerics/elementary.hpp"

namespace samebits {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kExpRange = 700;  // Beyond it, e^x counts as zero or infinity.
constexpr std::int64_t kNoChoice = -1;

double own_exp(double x) {
  if (x < -kExpRange) return 0;
  return x > kExpRange ? kInfinity : elementary::detail::exp2(x * std::numbers::log2e);
}

double own_log(double x) { return elementary::detail::log2(x) * std::numbers::ln2; }

// The lowest index of the largest logit; kNoChoice if the row is no distribution.
std::int64_t greedy_choice(std::span<const float> row) {
  std::size_t best = 0;
  for (std::size_t i = 0; i < row.size(); ++i) {
    if (is_nan(row[i])) return kNoChoice;
    if (row[i] > row[best]) best = i;
  }
  return row[best] > -kInfinity && row[best] < kInfinity ? static_cast<std::int64_t>(best) : kNoChoice;
}

// A row of logits, less its largest.
struct ShiftedRow {
  std::span<const float> logits;
  std::int64_t choice;

  double operator[](std::size_t i) const { return static_cast<double>(logits[i]) - logits[choice]; }
};

std::vector<ShiftedRow> shifted_rows(const TensorView& view, std::string_view owner, std::size_t start) {
  const Matrix matrix = as_matrix(view);
  std::vector<ShiftedRow> rows(matrix.rows);
  parallel_for(matrix.rows, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      const std::span logits(matrix.row<const float>(row), matrix.columns);
      rows[row] = {logits, greedy_choice(logits)};
    }
  });
  if (const auto bad = std::ranges::find(rows, kNoChoice, &ShiftedRow::choice); bad != rows.end()) {
    refuse("the {}'s logits at position {} hold NaN or +infinity, or nothing but -infinity", owner,
           start + (bad - rows.begin()));
  }
  return rows;
}

struct Sums {
  double reference_mass = 0;
  double mass = 0;
  double weighted_gap = 0;
};

SAMEBITS_CPU_CLONES Sums sum_over_tokens(const ShiftedRow& reference, const ShiftedRow& model) {
  Sums sums;
  for (std::size_t i = 0; i < reference.logits.size(); ++i) {
    const double weight = own_exp(reference[i]);
    sums.reference_mass += weight;
    sums.mass += own_exp(model[i]);
    if (weight > 0) sums.weighted_gap += weight * (reference[i] - model[i]);
  }
  return sums;
}

double percentile(const std::vector<double>& sorted, std::int64_t per_mille) {
  return sorted[ceil_div(std::ssize(sorted) * per_mille, std::int64_t{1000}) - 1];
}

}  // namespace

void DivergenceMeter::add(const TensorView& reference, const TensorView& logits,
                          std::span<const Token> next_tokens) {
  Checker check("divergence");
  check.tensor("reference", reference).dtype(DType::f32).rank(2).matrix();
  check.tensor("logits", logits).dtype(DType::f32).shape(reference.shape).matrix();
  const std::int64_t rows = reference.shape[0];
  const std::int64_t vocabulary = reference.shape[1];
  const std::size_t start = positions_.size();
  check.require(check.device() == Device::cpu(), "the logits must be on the CPU");
  check.require(std::ssize(next_tokens) == rows, "{} rows have {} next tokens", rows, next_tokens.size());
  for (const Token token : next_tokens) {
    check.require(token >= 0 && token < vocabulary, "token {} is outside the vocabulary of {}", token,
                  vocabulary);
  }
  const std::vector<ShiftedRow> reference_rows = shifted_rows(reference, "reference", start);
  const std::vector<ShiftedRow> model_rows = shifted_rows(logits, "model", start);

  positions_.resize(start + rows);
  parallel_for(rows, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      const Sums sums = sum_over_tokens(reference_rows[row], model_rows[row]);
      const double divergence =
          sums.weighted_gap / sums.reference_mass + own_log(sums.mass / sums.reference_mass);
      positions_[start + row] = {
          .divergence = std::max(0.0, divergence),  // Rounding can take it just below zero.
          .reference_loss = own_log(sums.reference_mass) - reference_rows[row][next_tokens[row]],
          .loss = own_log(sums.mass) - model_rows[row][next_tokens[row]],
          .same_choice = reference_rows[row].choice == model_rows[row].choice};
    }
  });
}

Divergence DivergenceMeter::result() const {
  if (positions_.empty()) refuse("divergence: there are no positions");
  std::vector<double> sorted(positions_.size());
  std::ranges::transform(positions_, sorted.begin(), &Position::divergence);
  std::ranges::sort(sorted);
  Divergence figures{
      .positions = std::ssize(positions_),
      .median = percentile(sorted, 500),
      .p90 = percentile(sorted, 900),
      .p99 = percentile(sorted, 990),
      .p999 = percentile(sorted, 999),
      .max = sorted.back(),
      .max_position = std::ranges::max_element(positions_, {}, &Position::divergence) - positions_.begin()};

  const auto mean_of = [&](auto Position::*member) {
    double sum = 0;
    for (const Position& position : positions_) sum += position.*member;
    return sum / static_cast<double>(positions_.size());
  };
  // One piece, for its IEEE defaults.
  parallel_for(1, 1, [&](std::int64_t /*first*/, std::int64_t /*end*/) {
    figures.mean = mean_of(&Position::divergence);
    figures.top1_agreement = mean_of(&Position::same_choice);
    figures.reference_perplexity = own_exp(mean_of(&Position::reference_loss));
    figures.perplexity = own_exp(mean_of(&Position::loss));
  });
  return figures;
}

}  // namespace samebits
