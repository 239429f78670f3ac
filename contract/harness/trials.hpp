// The gates that run kernels: bits, replacement, invariance, graphs, and with each of them memory.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "harness/report.hpp"
#include "harness/stage.hpp"

namespace samebits::contract {

// The parts of a case's batch that every variant runs on their own.
std::vector<Window> windows_of(const Case& shape);
// The row counts at which dispatch makes another choice than for the count before.
std::vector<std::int64_t> dispatch_thresholds(const Case& shape, const Views& views);

// Puts the shipped variants, or a planted fault in their place, through the gates on one loaded stage. What
// has failed once is left out of later trials, so a gate goes red only for a reason of its own.
class Trials {
 public:
  Trials(std::string label, const Case& shape, Stage& stage, Session& session, Report& report,
         const Fault* fault = nullptr)
      : label_(std::move(label)),
        case_(shape),
        stage_(stage),
        session_(session),
        report_(report),
        fault_(fault) {}

  void check_bits();
  // Returns whether any variant was held to it.
  bool check_replacement(const Baseline& baseline);
  void check_repeat(int max_sms);
  void check_batches();
  // Returns how many there are.
  std::int64_t check_thresholds();
  // `loaded` is on the stage before and afterwards.
  void check_graphs(const Truth& loaded);

  [[nodiscard]] const std::set<std::string>& ran() const { return ran_; }

 private:
  [[nodiscard]] std::vector<std::string_view> subjects(const Call& call) const;
  void launch(const Call& call, std::string_view subject);
  void try_all(Gate gate, const std::string& context, int max_sms = 0);
  void attempt(Gate gate, std::string_view subject, const std::string& context,
               const std::function<void()>& body, int max_sms = 0);
  void note_error(Gate gate, std::string_view subject, const std::string& context, const char* what);

  std::string label_;
  const Case& case_;
  Stage& stage_;
  Session& session_;
  Report& report_;
  const Fault* fault_;
  std::set<std::string> ran_;
  std::set<std::string, std::less<>> failed_;
};

}  // namespace samebits::contract
