#include "harness/contract.hpp"

#include <algorithm>
#include <chrono>

#include "core/has_cuda.hpp"
#include "core/kernel_set.hpp"
#include "core/refuse.hpp"
#include "harness/accuracy.hpp"
#include "harness/resource_gates.hpp"
#include "harness/trials.hpp"

namespace samebits::contract {
namespace {

std::string label_of(const Spec& spec, const Case& shape) {
  return fmt::format("{}/{}", spec.title(), shape.name);
}

bool is_chosen(const Spec& spec, const Case& shape, const Options& options) {
  return (shape.small || !options.small) && label_of(spec, shape).find(options.filter) != std::string::npos;
}

// A slip here would silently drop a control, or give two cases one hash.
void check_registration(const Spec& spec) {
  const auto cases_named = [&](const std::string& name) {
    return std::ranges::count(spec.cases, name, &Case::name);
  };
  if (spec.faults.empty() && !spec.is_superseded) refuse("{} has no planted fault", spec.op);
  for (const Case& shape : spec.cases) {
    if (cases_named(shape.name) > 1) refuse("two cases are named {}", label_of(spec, shape));
  }
  for (const Fault& fault : spec.faults) {
    if (cases_named(fault.case_name) == 0)
      refuse("{} has no case {} for '{}'", spec.op, fault.case_name, fault.name);
  }
}

class Run {
 public:
  explicit Run(const Options& options)
      : options_(options),
        on_gpu_(options.device.is_cuda()),
        portable_(on_gpu_ && is_portable(options.device)),
        session_(options.device),
        resources_(options.resources) {
    report_.device = to_string(options.device);
    if (on_gpu_) report_.device += fmt::format(" ({})", gpu_info(options.device.index).name);
    if (portable_) report_.device += " with the portable kernels";
    report_.filter = options.filter;
    report_.small = options.small;
    report_.toolchain = embedded::kToolchain;
    if (!on_gpu_)
      report_.skipped.insert("the kernels, graphs, SM counts and dispatch thresholds: they need a GPU");
    if (!kHasCuda) report_.skipped.insert("resources: this build has no kernels");
    if (options.small)
      report_.skipped.insert(
          "batches, dispatch thresholds, graphs and planted faults: --small leaves them out");
  }

  Report check_all(const std::vector<Spec>& specs) {
    for (const Spec& spec : specs) {
      if (!check_op(spec)) return std::move(report_);
    }
    resources_.check_kernels(is_complete(), report_);
    resources_.run_controls(report_);
    return std::move(report_);
  }

 private:
  [[nodiscard]] bool is_complete() const { return options_.filter.empty() && !options_.small; }

  [[nodiscard]] bool on_hopper() const { return on_gpu_ && !portable_; }

  [[nodiscard]] bool twin_models_device(const Spec& spec) const {
    if (!portable_ || spec.products == Products::none) return true;
    return spec.products == Products::sixteen_bit &&
           gpu_info(options_.device.index).compute_capability == kHopperCapability;
  }

  // Returns false if the GPU is lost.
  bool check_op(const Spec& spec) {
    const auto start = std::chrono::steady_clock::now();
    summary_ = {.op = spec.title()};
    used_baselines_.clear();
    bool alive = true;
    for (const Case& shape : spec.cases) {
      if (!alive || !is_chosen(spec, shape, options_)) continue;
      label_ = label_of(spec, shape);
      if (options_.on_case) options_.on_case(label_, report_);
      ++summary_.shapes;
      try {
        check_case(spec, shape);
      } catch (const Error& error) {
        report_.fail({Gate::bits, label_, error.what(), true});
        alive = gpu_is_alive();
      }
    }
    if (alive && summary_.shapes > 0) check_baselines_were_used(spec);
    summary_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (summary_.shapes > 0) report_.ops.push_back(summary_);
    return alive;
  }

  bool gpu_is_alive() {
    try {
      session_.wait();
      return true;
    } catch (const DeviceError&) {
      report_.skipped.insert(fmt::format("everything after {}: the GPU is in an error state", label_));
      return false;
    }
  }

  void check_case(const Spec& spec, const Case& shape) {
    if (kHasCuda) resources_.check_launches(label_, shape, report_);
    const Truth truth(shape, 0);
    check_hash(truth.results, report_);
    const bool has_twin = twin_models_device(spec);
    if (has_twin && shape.reference)
      check_accuracy(shape, truth.inputs, truth.results, label_, report_, summary_);
    if (!on_gpu_ && (!shape.samples.empty() || Layout(shape).is_far())) {
      summary_.kernels.emplace("twin");
      report_.skipped.insert("all but the hashes of the very large shapes: they need a GPU");
      return;
    }

    Stage stage(shape, session_, has_twin);
    stage.load(truth);
    if (!has_twin) check_without_twin(spec, shape, stage, truth);
    Trials trials(label_, shape, stage, session_, report_);
    trials.check_bits();
    if (options_.keep_hashes) report_.hashes[label_] = sha256_of(results_of(nullptr, stage, truth));
    for (const Baseline& baseline : spec.baselines) {
      const bool takes = baseline.takes != nullptr ? baseline.takes(shape) : shape.samples.empty();
      if (takes && (on_hopper() || !baseline.needs_gpu) && trials.check_replacement(baseline))
        used_baselines_.insert(baseline.name);
    }
    if (options_.small) {
      if (on_gpu_) trials.check_repeat(kFewSms.back());
    } else if (!Layout(shape).is_far()) {
      check_invariance(trials, shape, on_gpu_);
      summary_.thresholds += trials.check_thresholds();
      if (on_gpu_ && shape.samples.empty()) trials.check_graphs(truth);
    }
    summary_.kernels.insert(trials.ran().begin(), trials.ran().end());

    for (const Fault& fault : spec.faults) {
      if (fault.case_name == shape.name && !options_.small) check_fault(spec, fault, shape, stage, truth);
    }
  }

  // The other gates hold every variant to dispatch's choice, so that one is held to float64.
  void check_without_twin(const Spec& spec, const Case& shape, Stage& stage, const Truth& truth) {
    report_.skipped.insert(
        fmt::format("the twin's bits for {}: this arithmetic profile has no twin", spec.op));
    const std::vector<Piece> results = results_of(nullptr, stage, truth);
    // A reference that goes stage by stage needs this device's stages, and without them expects nothing.
    Views views = truth.inputs;
    for (const Piece& piece : results) {
      if (!shape.operands[piece.operand].has_values()) views.entries[piece.operand].second = piece.values;
    }
    if (shape.reference && !shape.reference(views).empty())
      return check_accuracy(shape, views, results, label_, report_, summary_);
    check_near_twin(shape, results, truth.results, label_, report_);
  }

  static void check_invariance(Trials& trials, const Case& shape, bool vary_sms) {
    if (shape.samples.empty()) {
      trials.check_repeat(0);
      for (const int max_sms : kFewSms) {
        if (vary_sms) trials.check_repeat(max_sms);
      }
    } else {
      trials.check_repeat(kMostSms);
    }
    trials.check_batches();
  }

  void check_hash(const std::vector<Piece>& results, Report& report) const {
    const auto recorded = options_.hashes.find(label_);
    if (recorded == options_.hashes.end())
      return report.postpone(Gate::hashes, "some cases have no hash from the H100");
    const std::string hash = sha256_of(results);
    report.note(Gate::hashes, label_,
                hash == recorded->second
                    ? ""
                    : fmt::format("the twin gives {}, and the H100 gave {}", hash, recorded->second));
  }

  // Runs the call or a fault once more, and fetches what it wrote.
  std::vector<Piece> results_of(const Fault* fault, Stage& stage, const Truth& truth) {
    session_.begin_trial();
    stage.reset();
    fault != nullptr ? fault->routine(stage.call(), session_) : session_.run(stage.call());
    return stage.download(truth.results);
  }

  void check_fault(const Spec& spec, const Fault& fault, const Case& shape, Stage& stage,
                   const Truth& truth) {
    const std::string name = fmt::format("{}: {}", spec.op, fault.name);
    const auto skip = [&](const char* why) {
      report_.controls.push_back({name, fault.gate, Control::Outcome::skipped, why});
    };
    if (!on_gpu_ && (fault.needs_gpu || fault.gate == Gate::graphs)) return skip("it needs a GPU");
    if (portable_ && fault.needs_gpu) return skip("it is a kernel for Hopper");
    if (fault.gate == Gate::hashes && !twin_models_device(spec)) return skip("this profile has no hashes");
    if (fault.gate == Gate::hashes && !options_.hashes.contains(label_))
      return skip("its case has no hash yet");
    Report trial;
    Trials trials(label_, shape, stage, session_, trial, fault.gate == Gate::replacement ? nullptr : &fault);
    if (fault.gate == Gate::accuracy) {
      OpSummary unused;
      check_accuracy(shape, truth.inputs, results_of(&fault, stage, truth), label_, trial, unused);
    } else if (fault.gate == Gate::hashes) {
      check_hash(results_of(&fault, stage, truth), trial);
    } else if (fault.gate == Gate::replacement) {
      trials.check_replacement({fault.name, "", fault.routine});
    } else {
      trials.check_bits();
      if (fault.gate == Gate::invariance) check_invariance(trials, shape, true);
      if (fault.gate == Gate::graphs) trials.check_graphs(truth);
    }
    report_.add_control(name, fault.gate, trial);
  }

  void check_baselines_were_used(const Spec& spec) {
    for (const Baseline& baseline : spec.baselines) {
      const std::string name = fmt::format("{}: {}", spec.op, baseline.name);
      if (baseline.needs_gpu && !on_hopper()) {
        report_.skipped.insert(fmt::format("the baseline '{}': it needs a GPU with Hopper's kernels", name));
      } else if (is_complete() && !used_baselines_.contains(baseline.name)) {
        report_.fail({Gate::replacement, name, "no variant was held to this baseline"});
      }
    }
  }

  // So few that persistent blocks take many tiles each; and for the very large shapes, merely fewer.
  static constexpr std::array kFewSms{1, 9};
  static constexpr int kMostSms = 100;

  const Options& options_;
  bool on_gpu_;
  bool portable_;
  Session session_;
  ResourceGates resources_;
  Report report_;
  OpSummary summary_;
  std::string label_;
  std::set<std::string> used_baselines_;
};

}  // namespace

std::vector<std::string> chosen_cases(const std::vector<Spec>& specs, const Options& options) {
  std::vector<std::string> labels;
  for (const Spec& spec : specs) {
    check_registration(spec);
    for (const Case& shape : spec.cases) {
      if (is_chosen(spec, shape, options)) labels.push_back(label_of(spec, shape));
    }
  }
  if (labels.empty())
    refuse("no {}case matches '{}' (--list names them all)", options.small ? "small " : "", options.filter);
  return labels;
}

Report run_contract(const std::vector<Spec>& specs, const Options& options) {
  chosen_cases(specs, options);
  return Run(options).check_all(specs);
}

}  // namespace samebits::contract
