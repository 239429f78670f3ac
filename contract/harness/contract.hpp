// Runs ops through the gates. docs/contract.md says what each checks.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/records.hpp"
#include "harness/report.hpp"

namespace samebits::contract {

struct Options {
  Device device;
  std::string filter;        // Only the cases whose "op/case" contains this.
  bool small = false;        // Only the small cases, with few trials.
  bool keep_hashes = false;  // Fill Report::hashes.
  Section hashes;            // By "op/case".
  Record resources;          // By toolchain.
  // Called before each case.
  std::function<void(const std::string& label, const Report& so_far)> on_case;
};

// Both throw InvalidArgument if no case is chosen.
std::vector<std::string> chosen_cases(const std::vector<Spec>& specs, const Options& options);
Report run_contract(const std::vector<Spec>& specs, const Options& options);

}  // namespace samebits::contract
