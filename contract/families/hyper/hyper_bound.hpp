// What float64 gives for the hyper-connection ops, with the bounds of docs/orders/hyper-connections.md.
#pragma once

#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

std::vector<Expectation> hyper_inject_expectations(const Views& views);
std::vector<Expectation> hyper_gates_expectations(const Views& views);
std::vector<Expectation> hyper_mean_expectations(const Views& views);
std::vector<Expectation> hyper_mix_expectations(const Views& views, double epsilon);

}  // namespace samebits::contract
