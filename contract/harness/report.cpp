#include "harness/report.hpp"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace samebits::contract {
namespace {

using Outcome = Control::Outcome;

std::pair<std::int64_t, std::int64_t> kernels_and_shapes(const Report& report) {
  std::pair<std::int64_t, std::int64_t> totals;
  for (const OpSummary& op : report.ops) {
    totals.first += std::ssize(op.kernels);
    totals.second += op.shapes;
  }
  return totals;
}

std::string op_table(const Report& report) {
  constexpr std::string_view kLine = "{:<22}{:>8}{:>8}{:>12}{:>13}{:>14}{:>9}\n";
  std::string text =
      fmt::format(kLine, "op", "kernels", "shapes", "thresholds", "error/bound", "16-bit/bound", "seconds");
  for (const OpSummary& op : report.ops) {
    text += fmt::format(kLine, op.op, op.kernels.size(), op.shapes, op.thresholds,
                        fmt::format("{:.2f}", op.worst_error),
                        op.miss_in_16_bits > 0 ? fmt::format("{:.0f}", op.miss_in_16_bits) : "-",
                        fmt::format("{:.1f}", op.seconds));
  }
  return text;
}

std::string gate_table(const Report& report) {
  constexpr std::string_view kLine = "{:<22}{:>8}{:>8}{:>12}{:>13}\n";
  std::string text = fmt::format(kLine, "gate", "passed", "failed", "pending", "controls red");
  for (std::size_t i = 0; i < kGateNames.size(); ++i) {
    const auto red = std::ranges::count_if(report.controls, [i](const Control& control) {
      return control.gate == static_cast<Gate>(i) && control.outcome == Outcome::red;
    });
    const Tally& tally = report.gates.at(i);
    text += fmt::format(kLine, kGateNames.at(i), tally.passed, tally.failed, tally.pending, red);
  }
  return text;
}

}  // namespace

void Report::fail(Failure failure) {
  ++tally(failure.gate).failed;
  failures.push_back(std::move(failure));
}

void Report::note(Gate gate, const std::string& subject, const std::string& problem) {
  if (!problem.empty()) return fail({gate, subject, problem});
  ++tally(gate).passed;
}

void Report::postpone(Gate gate, const std::string& why) {
  ++tally(gate).pending;
  pending.insert(why);
}

void Report::add_control(const std::string& name, Gate gate, const Report& trial) {
  const auto caught = std::ranges::find_if(
      trial.failures, [gate](const Failure& failure) { return failure.gate == gate && !failure.is_error; });
  if (caught != trial.failures.end()) return controls.push_back({name, gate, Outcome::red, caught->text});
  controls.push_back(
      {name, gate, Outcome::missed,
       trial.failures.empty() ? "it passed" : "instead, " + to_string(trial.failures.front())});
}

std::int64_t Report::count(Outcome outcome) const {
  return std::ranges::count(controls, outcome, &Control::outcome);
}

std::string to_string(const Failure& failure) {
  return fmt::format("{}: {}: {}", name_of(failure.gate), failure.subject, failure.text);
}

std::string as_text(const Report& report) {
  constexpr std::size_t kMaxFailures = 40;
  std::string text = op_table(report) + "\n" + gate_table(report) + "\n";
  for (std::size_t i = 0; i < std::min(report.failures.size(), kMaxFailures); ++i) {
    text += fmt::format("failed: {}\n", to_string(report.failures[i]));
  }
  if (report.failures.size() > kMaxFailures) {
    text += fmt::format("failed: {} more, which --json lists\n", report.failures.size() - kMaxFailures);
  }
  for (const Control& control : report.controls) {
    if (control.outcome == Outcome::red) continue;
    text += fmt::format("{}: the {} control '{}': {}\n",
                        control.outcome == Outcome::missed ? "missed" : "skipped", name_of(control.gate),
                        control.name, control.text);
  }
  for (const std::string& line : report.skipped) text += fmt::format("skipped: {}\n", line);
  for (const std::string& line : report.pending) text += fmt::format("pending: {}\n", line);
  const auto [kernels, shapes] = kernels_and_shapes(report);
  return text +
         fmt::format("{} on {}{}{}: {} {}, {} shapes, {} failures; controls: {} red, {} missed, {} skipped\n",
                     report.passed() ? "PASSED" : "FAILED", report.device,
                     report.filter.empty() ? "" : fmt::format(", filtered by '{}'", report.filter),
                     report.small ? ", small shapes only" : "", kernels,
                     report.device == "cpu" ? "twins" : "kernels", shapes, report.failures.size(),
                     report.count(Outcome::red), report.count(Outcome::missed),
                     report.count(Outcome::skipped));
}

std::string as_json(const Report& report) {
  using Json = nlohmann::ordered_json;
  const auto [kernels, shapes] = kernels_and_shapes(report);
  Json json;
  json["passed"] = report.passed();
  json["device"] = report.device;
  json["numerics_version"] = kNumericsVersion;
  json["toolchain"] = report.toolchain;
  json["filtered"] = !report.filter.empty() || report.small;
  json["filter"] = report.filter;
  json["small"] = report.small;
  json["kernels"] = kernels;
  json["shapes"] = shapes;
  json["controls_red"] = report.count(Outcome::red);
  json["controls_missed"] = report.count(Outcome::missed);
  json["controls_skipped"] = report.count(Outcome::skipped);
  for (std::size_t i = 0; i < kGateNames.size(); ++i) {
    const Tally& tally = report.gates.at(i);
    json["gates"][std::string(kGateNames.at(i))] = {
        {"passed", tally.passed}, {"failed", tally.failed}, {"pending", tally.pending}};
  }
  for (const OpSummary& op : report.ops) {
    json["ops"][op.op] = {{"kernels", op.kernels},
                          {"shapes", op.shapes},
                          {"thresholds", op.thresholds},
                          {"worst_error", op.worst_error},
                          {"miss_in_16_bits", op.miss_in_16_bits},
                          {"seconds", op.seconds}};
  }
  json["controls"] = Json::array();
  for (const Control& control : report.controls) {
    constexpr std::array kOutcomes{"red", "missed", "skipped"};
    json["controls"].push_back({{"name", control.name},
                                {"gate", name_of(control.gate)},
                                {"outcome", kOutcomes.at(static_cast<std::size_t>(control.outcome))},
                                {"text", control.text}});
  }
  json["failures"] = Json::array();
  for (const Failure& failure : report.failures) {
    json["failures"].push_back(
        {{"gate", name_of(failure.gate)}, {"subject", failure.subject}, {"text", failure.text}});
  }
  json["skipped"] = report.skipped;
  json["pending"] = report.pending;
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace samebits::contract
