#include "harness/accuracy.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/refuse.hpp"
#include "numerics/formats.hpp"

namespace samebits::contract {
namespace {

// Half the spacing of `dtype` at `magnitude`.
double rounding_error(DType dtype, double magnitude) {
  const auto half_ulp = [magnitude](double least_exponent, int digits) {
    return std::exp2(std::max(std::logb(magnitude), least_exponent) - digits);
  };
  switch (dtype) {
    case DType::f32:
      return half_ulp(-126, 24);
    case DType::bf16:
      return half_ulp(-126, 8);
    case DType::f16:
      return half_ulp(-14, 11);
    case DType::e4m3:
      return half_ulp(-6, 4);
    default:
      return 0;
  }
}

struct Worst {
  double bounds = 0;
  std::size_t index = 0;
};

// What the last rounding does not explain. A result of the wrong class is infinitely far.
Worst worst_error(const std::vector<double>& got, const Expectation& expected, DType dtype) {
  Worst worst;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double exact = expected.exact.at(i);
    if (got[i] == exact || (std::isnan(got[i]) && std::isnan(exact))) continue;
    const double bound = expected.bound.empty() ? 0 : expected.bound.at(i);
    const double excess = std::abs(got[i] - exact) - rounding_error(dtype, std::abs(exact) + bound);
    const double bounds = !std::isfinite(excess) ? kInfinity : excess > 0 ? excess / bound : 0;
    if (bounds > worst.bounds) worst = {bounds, i};
  }
  return worst;
}

}  // namespace

double add_in_16_bits(double sum, double term) { return widen(narrow<F16>(static_cast<float>(sum + term))); }

std::vector<double> relative_bound(std::vector<double> exact, double share) {
  for (double& value : exact) value = std::abs(value) * share;
  return exact;
}

Expectation added_to(const std::vector<double>& earlier, Expectation result) {
  for (std::size_t i = 0; i < earlier.size(); ++i) {
    result.exact[i] += earlier[i];
    result.bound[i] += kF32Roundoff * (std::abs(result.exact[i]) + result.bound[i]);
  }
  return result;
}

void check_accuracy(const Case& shape, const Views& inputs, const std::vector<Piece>& results,
                    const std::string& subject, Report& report, OpSummary& summary) {
  for (const Expectation& expected : shape.reference(inputs)) {
    const auto piece = std::ranges::find_if(results, [&](const Piece& result) {
      return shape.operands[result.operand].name == expected.operand;
    });
    std::vector<double> got;
    if (piece != results.end()) got = expected.read ? expected.read(piece->values) : values_of(piece->values);
    if (piece == results.end() || got.size() != expected.exact.size()) {
      refuse("the reference's {} matches no whole written operand", expected.operand);
    }
    const DType dtype = piece->values.view().dtype;
    const auto [bounds, index] = worst_error(got, expected, dtype);
    summary.worst_error = std::max(summary.worst_error, bounds);
    report.note(Gate::accuracy, subject,
                bounds <= 1
                    ? ""
                    : fmt::format("{}[{}] is {:.9g}, which is {:.3g} bounds from {:.9g}", expected.operand,
                                  index, got[index], bounds, expected.exact[index]));
    if (expected.in_16_bits.empty()) continue;
    const double miss = worst_error(expected.in_16_bits, expected, dtype).bounds;
    summary.miss_in_16_bits = summary.miss_in_16_bits > 0 ? std::min(summary.miss_in_16_bits, miss) : miss;
    report.note(Gate::accuracy, subject,
                miss >= kWideMiss
                    ? ""
                    : fmt::format("the inputs are too easy: a sum in f16 is only {:.3g} bounds away", miss));
  }
}

void check_near_twin(const Case& shape, const std::vector<Piece>& results, const std::vector<Piece>& twin,
                     const std::string& subject, Report& report) {
  // Experts quantize their activations again, which turns a last bit into an eighth of a few values.
  constexpr double kMaxDistance = 0.03;
  for (std::size_t piece = 0; piece < results.size(); ++piece) {
    if (results[piece].values.view().dtype == DType::i32) continue;  // A near tie may go either way.
    const std::vector<double> got = values_of(results[piece].values);
    const std::vector<double> wanted = values_of(twin.at(piece).values);
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (!std::isfinite(got[i]) && !std::isfinite(wanted[i])) continue;
      error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
      size += wanted[i] * wanted[i];
    }
    const bool is_near = std::isfinite(error) && error <= kMaxDistance * kMaxDistance * size;
    report.note(Gate::accuracy, subject,
                is_near ? ""
                        : fmt::format("{} is {:.3g} from the twin's in relative L2",
                                      shape.operands[results[piece].operand].name, std::sqrt(error / size)));
  }
}

}  // namespace samebits::contract
