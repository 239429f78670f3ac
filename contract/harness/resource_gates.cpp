#include "harness/resource_gates.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "harness/layout.hpp"
#include "harness/trials.hpp"

namespace samebits::contract {
namespace {

std::string section_name(const std::string& architecture) {
  return fmt::format("{}, {}", architecture, embedded::kToolchain);
}

const std::map<std::string, CompiledKernels>& compiled() {
  static const auto architectures = parse_ptxas_report(embedded::kPtxasReport);
  return architectures;
}

}  // namespace

Record built_resources() {
  Record record;
  for (const auto& [architecture, kernels] : compiled())
    record[section_name(architecture)] = as_section(kernels);
  return record;
}

ResourceGates::ResourceGates(const Record& recorded) {
  for (const auto& [architecture, kernels] : compiled()) {
    const auto section = recorded.find(section_name(architecture));
    gates_.emplace_back(architecture, kernels, section == recorded.end() ? nullptr : &section->second);
  }
}

void ResourceGates::check_launch(const std::string& subject, const KernelLaunch& launch, KernelSet set,
                                 Report& report) {
  std::string& name = names_[launch.tag];
  if (name.empty()) name = kernel_name(launch.tag);
  launched_.insert(name);
  // Hopper may be built without the kernels of other files, when it is to run their portable code.
  const bool is_compiled =
      std::ranges::any_of(gates_, [&](const ResourceGate& gate) { return gate.has(name); });
  for (const ResourceGate& gate : gates_) {
    const bool must_have_it = !is_compiled || (set == KernelSet::portable && !gate.is_hopper());
    if (must_have_it || (gate.has(name) && gate.is_hopper()))
      gate.check_launch(subject, name, launch, set, report);
  }
}

void ResourceGates::dry_run(const GpuInfo& gpu, const std::string& label, const Case& shape, Report& report) {
  DryRun noted(gpu);
  const KernelSet set = kernel_set(Device::cuda());
  saw_hopper_set_ = saw_hopper_set_ || set == KernelSet::hopper;
  const Layout layout(shape);
  auto* nowhere = reinterpret_cast<std::byte*>(std::uintptr_t{1} << 40);
  const Views views = layout.views_at(nowhere, Device::cuda());
  std::vector<Window> windows = windows_of(shape);
  windows.push_back(shape.whole());
  for (const Window window : windows) {
    const Call call = shape.bind(shape.narrowed(views, 0, window));
    const std::vector<std::string_view> variants = call.variants();
    if (variants.empty()) {
      report.fail({Gate::resources, fmt::format("{} on {} rows", label, window.count),
                   fmt::format("no variant takes it on {}", gpu.name)});
    }
    for (const std::string_view variant : variants) {
      for (const int max_sms : {0, 1}) {
        Launch launch{.variant = variant, .max_sms = max_sms};
        launch.workspace = {nowhere + layout.bytes(), call.plan(launch).workspace_bytes};
        call.run(launch);
      }
      const std::string subject = fmt::format("{} {} on {} rows", label, variant, window.count);
      for (const KernelLaunch& launch : noted.launches) check_launch(subject, launch, set, report);
      noted.launches.clear();
    }
  }
}

void ResourceGates::check_launches(const std::string& label, const Case& shape, Report& report) {
  dry_run({"an H100", 90, 132}, label, shape, report);
  dry_run({"an RTX 3060", 86, 28}, label, shape, report);
}

void ResourceGates::check_kernels(bool complete, Report& report) const {
  for (const ResourceGate& gate : gates_) gate.check_kernels(launched_, complete && saw_hopper_set_, report);
}

void ResourceGates::run_controls(Report& report) const {
  if (!launched_.empty()) run_resource_controls(report);
}

}  // namespace samebits::contract
