#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "harness/spec.hpp"

namespace samebits::contract {

struct Tally {
  std::int64_t passed = 0;
  std::int64_t failed = 0;
  std::int64_t pending = 0;  // Nothing is recorded to compare with.
};

struct Failure {
  Gate gate;
  std::string subject;  // Such as "fp8_gemm/m1_n576_k7168 split_4".
  std::string text;
  bool is_error = false;  // The check could not be made.
};

struct Control {
  enum class Outcome : std::uint8_t { red, missed, skipped };

  std::string name;
  Gate gate;
  Outcome outcome;
  std::string text;
};

struct OpSummary {
  std::string op;
  std::int64_t shapes = 0;
  std::int64_t thresholds = 0;
  std::set<std::string> kernels;  // The variants that ran.
  double worst_error = 0;         // The twin's, as a share of its bound.
  double miss_in_16_bits = 0;     // The least over the cases that measure it, as a multiple of the bound.
  double seconds = 0;
};

struct Report {
  std::string device;
  std::string filter;
  bool small = false;
  std::string toolchain;
  std::array<Tally, kGateNames.size()> gates{};
  std::vector<OpSummary> ops;
  std::vector<Control> controls;
  std::vector<Failure> failures;
  std::set<std::string> skipped;
  std::set<std::string> pending;
  std::map<std::string, std::string> hashes;  // Of the device's results, by case.

  Tally& tally(Gate gate) { return gates.at(static_cast<std::size_t>(gate)); }
  void fail(Failure failure);
  // An empty `problem` is a pass.
  void note(Gate gate, const std::string& subject, const std::string& problem);
  void postpone(Gate gate, const std::string& why);
  // `trial` is the report of a planted fault's own run.
  void add_control(const std::string& name, Gate gate, const Report& trial);

  [[nodiscard]] std::int64_t count(Control::Outcome outcome) const;
  [[nodiscard]] bool passed() const { return failures.empty() && count(Control::Outcome::missed) == 0; }
};

std::string to_string(const Failure& failure);
std::string as_text(const Report& report);
std::string as_json(const Report& report);

}  // namespace samebits::contract
