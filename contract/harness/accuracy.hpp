// The accuracy gate.
#pragma once

#include <string>
#include <vector>

#include "harness/report.hpp"
#include "harness/truth.hpp"

namespace samebits::contract {

// A sum in 16 bits must be at least this many bounds away.
inline constexpr double kWideMiss = 10;

// One addition to a sum that is kept in f16, the finer of the 16-bit formats.
double add_in_16_bits(double sum, double term);

// |exact| * share, as a bound.
std::vector<double> relative_bound(std::vector<double> exact, double share);

// What `result` becomes when it is added to `earlier` in f32.
Expectation added_to(const std::vector<double>& earlier, Expectation result);

// Holds `results` to the case's reference on `inputs`.
void check_accuracy(const Case& shape, const Views& inputs, const std::vector<Piece>& results,
                    const std::string& subject, Report& report, OpSummary& summary);

// For a device that the twin does not model, on cases that are too large for float64. It finds wrong
// indices, and no wrong rounding.
void check_near_twin(const Case& shape, const std::vector<Piece>& results, const std::vector<Piece>& twin,
                     const std::string& subject, Report& report);

}  // namespace samebits::contract
