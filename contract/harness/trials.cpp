#include "harness/trials.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "samebits/error.hpp"

namespace samebits::contract {
namespace {

std::string context_of(Window window) {
  return fmt::format(" on {} rows from row {}", window.count, window.first);
}

}  // namespace

std::vector<Window> windows_of(const Case& shape) {
  const std::int64_t step = shape.row_step();
  const std::int64_t steps = ceil_div(shape.rows(), step);
  const std::int64_t most = std::min<std::int64_t>(steps - 1, 260);
  std::vector<Window> windows;
  for (const auto& [first, count] : std::initializer_list<Window>{
           {0, 1}, {steps - 1, 1}, {3, 4}, {0, 16}, {steps / 2, 33}, {steps - 68, 68}, {1, most}}) {
    if (first < 0 || count < 1 || count == steps || first + count > steps) continue;
    windows.push_back({first * step, std::min(count * step, shape.rows() - first * step)});
  }
  return windows;
}

std::vector<std::int64_t> dispatch_thresholds(const Case& shape, const Views& views) {
  std::vector<std::int64_t> thresholds;
  std::string_view before;
  for (std::int64_t count = shape.row_step(); count <= shape.rows(); count += shape.row_step()) {
    const std::string_view chosen = shape.bind(shape.narrowed(views, 0, {0, count})).plan().variant;
    if (!before.empty() && chosen != before) thresholds.push_back(count);
    before = chosen;
  }
  return thresholds;
}

std::vector<std::string_view> Trials::subjects(const Call& call) const {
  std::vector<std::string_view> names =
      fault_ != nullptr ? std::vector<std::string_view>{fault_->name} : call.variants();
  std::erase_if(names, [this](std::string_view name) { return failed_.contains(name); });
  return names;
}

void Trials::launch(const Call& call, std::string_view subject) {
  if (fault_ != nullptr) return fault_->routine(call, session_);
  ran_.emplace(subject);
  session_.run(call, subject);
}

void Trials::attempt(Gate gate, std::string_view subject, const std::string& context,
                     const std::function<void()>& body, int max_sms) {
  std::vector<Finding> findings;
  try {
    session_.begin_trial(max_sms);
    stage_.reset();
    body();
    findings = stage_.inspect();
  } catch (const Error& error) {
    return note_error(gate, subject, context, error.what());
  }
  if (findings.empty()) {
    ++report_.tally(gate).passed;
    ++report_.tally(Gate::memory).passed;
    return;
  }
  for (const Finding& finding : findings) {
    report_.fail({finding.is_wrong_result ? gate : Gate::memory,
                  fmt::format("{} {}{}", label_, subject, context), finding.text});
  }
  failed_.emplace(subject);
  stage_.repair();
}

void Trials::note_error(Gate gate, std::string_view subject, const std::string& context, const char* what) {
  report_.fail({gate, fmt::format("{} {}{}", label_, subject, context), what, true});
  failed_.emplace(subject);
  stage_.repair();  // Throws if the GPU is lost, which ends the run.
}

void Trials::try_all(Gate gate, const std::string& context, int max_sms) {
  const Call call = stage_.call();
  for (const std::string_view subject : subjects(call)) {
    attempt(
        gate, subject, context, [&] { launch(call, subject); }, max_sms);
  }
}

void Trials::check_bits() { try_all(Gate::bits, ""); }

// The replacements have just matched every byte that the baseline is now compared with.
bool Trials::check_replacement(const Baseline& baseline) {
  const Call call = stage_.call();
  const std::vector<std::string_view> names = subjects(call);
  const auto replacement = std::ranges::find_if(
      names, [&](std::string_view name) { return name.starts_with(baseline.replaced_by); });
  if (replacement == names.end()) return false;
  attempt(Gate::replacement, baseline.name, fmt::format(" against {}", *replacement),
          [&] { baseline.routine(call, session_); });
  return true;
}

void Trials::check_repeat(int max_sms) {
  try_all(Gate::invariance, max_sms == 0 ? " run again" : fmt::format(" on {} SMs", max_sms), max_sms);
}

void Trials::check_batches() {
  for (const Window window : windows_of(case_)) {
    stage_.select(window);
    try_all(Gate::invariance, context_of(window));
  }
  stage_.select(case_.whole());
}

std::int64_t Trials::check_thresholds() {
  const std::vector<std::int64_t> thresholds = dispatch_thresholds(case_, stage_.views());
  const std::int64_t step = case_.row_step();
  for (const std::int64_t threshold : thresholds) {
    for (const std::int64_t count : {threshold - step, threshold, threshold + step}) {
      if (count > case_.rows()) continue;
      // A choice may depend on which rows they are, so only the count past the threshold is moved.
      const Window window{count > threshold ? (case_.rows() - count) / step * step : 0, count};
      stage_.select(window);
      const Call call = stage_.call();
      const std::string_view chosen = call.plan().variant;
      if (!failed_.contains(chosen))
        attempt(Gate::invariance, chosen, context_of(window), [&] { session_.run(call); });
    }
  }
  stage_.select(case_.whole());
  return std::ssize(thresholds);
}

void Trials::check_graphs(const Truth& loaded) {
  const Call call = stage_.call();
  std::vector<std::pair<std::string_view, std::function<void()>>> replays;
  for (const std::string_view subject : subjects(call)) {
    try {
      replays.emplace_back(subject, session_.record([this, &call, subject] { launch(call, subject); }));
    } catch (const Error& error) {
      note_error(Gate::graphs, subject, " captured", error.what());
    }
  }
  const Truth changed(case_, loaded.draw + 1);
  for (const Truth* truth : {&changed, &loaded}) {
    stage_.load(*truth);
    for (const auto& [subject, replay] : replays) {
      if (!failed_.contains(subject))
        attempt(Gate::graphs, subject, fmt::format(" replayed on draw {}", truth->draw), replay);
    }
  }
}

}  // namespace samebits::contract
