#include "harness/resources.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <sstream>

#include "core/refuse.hpp"
#include "harness/layout.hpp"
#include "harness/trials.hpp"

namespace samebits::contract {
namespace {

constexpr int kRegistersOfSm = 65536;

// From the mangled name of a kernel or of its KernelTag, without the parameters.
std::string kernel_name(const std::string& mangled) {
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), &std::free);
  std::string name = plain ? plain.get() : mangled;
  for (const std::string_view noise : {"(anonymous namespace)::", "samebits::"}) {
    for (std::size_t at = name.find(noise); at != std::string::npos; at = name.find(noise, at))
      name.erase(at, noise.size());
  }
  for (const std::string_view prefix : {"KernelTag<", "&", "(", "void "}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  int depth = 0;
  for (std::size_t i = 0; i < name.size(); ++i) {
    if (depth == 0 && (name[i] == '(' || name[i] == '>')) return name.substr(0, i);
    depth += int{name[i] == '<'} - int{name[i] == '>'};
  }
  return name;
}

// The number that ends just before `words`, or 0 if the line lacks them.
int number_before(const std::string& line, std::string_view words) {
  const std::size_t end = line.find(words);
  return end == std::string::npos ? 0 : std::stoi(line.substr(line.rfind(' ', end - 1) + 1));
}

// The quoted name after `words`, or nothing if the line lacks them.
std::string name_after(const std::string& line, std::string_view words) {
  const std::size_t at = line.find(words);
  if (at == std::string::npos) return {};
  const std::size_t first = at + words.size();
  return kernel_name(line.substr(first, line.find('\'', first) - first));
}

std::string to_string(const KernelResources& kernel) {
  return fmt::format("registers {}, shared {}, stack {}, spill stores {}, spill loads {}", kernel.registers,
                     kernel.shared_bytes, kernel.stack_bytes, kernel.spill_store_bytes,
                     kernel.spill_load_bytes);
}

}  // namespace

CompiledKernels parse_ptxas_report(std::string_view report) {
  CompiledKernels kernels;
  std::string compiling;
  std::string described;  // May be a function that the kernel calls.
  std::istringstream lines{std::string(report)};
  for (std::string line; std::getline(lines, line);) {
    if (line.find("wgmma") != std::string::npos && line.find("serialized") != std::string::npos) {
      kernels[name_after(line, "function '")].serialises_wgmma = true;
    } else if (line.find("Compiling entry function") != std::string::npos) {
      compiling = name_after(line, "function '");
      if (kernels[compiling].registers > 0) refuse("two kernels are named {}", compiling);
    } else if (line.find("Function properties") != std::string::npos) {
      described = name_after(line, "properties for ");
    } else if (line.find("bytes stack frame") != std::string::npos && described == compiling) {
      kernels[compiling].stack_bytes = number_before(line, " bytes stack frame");
      kernels[compiling].spill_store_bytes = number_before(line, " bytes spill stores");
      kernels[compiling].spill_load_bytes = number_before(line, " bytes spill loads");
    } else if (line.find(": Used ") != std::string::npos) {
      kernels[compiling].registers = number_before(line, " registers");
      kernels[compiling].shared_bytes = number_before(line, " bytes smem");
    }
  }
  return kernels;
}

Section as_section(const CompiledKernels& kernels) {
  Section section;
  for (const auto& [name, kernel] : kernels) section[name] = to_string(kernel);
  return section;
}

std::string launch_problem(const KernelResources& kernel, const KernelLaunch& launch) {
  constexpr unsigned kMaxThreads = 1024;
  constexpr unsigned kMaxCluster = 8;
  constexpr unsigned kMaxOuterBlocks = 65535;
  const auto [x, y, z] = launch.blocks;
  if (launch.threads == 0 || launch.threads > kMaxThreads)
    return fmt::format("a block has {} threads", launch.threads);
  // Registers come in eights, and each of an SM's four schedulers has its own quarter of them.
  if (const unsigned registers = round_up(launch.threads, 4 * 32) * round_up(kernel.registers, 8);
      registers > kRegistersOfSm) {
    return fmt::format("{} threads of {} registers take {}, and an SM has {}", launch.threads,
                       kernel.registers, registers, kRegistersOfSm);
  }
  if (kernel.shared_bytes + launch.shared_bytes > kMaxSharedBytes) {
    return fmt::format("{} static and {} dynamic bytes of shared memory are more than {}",
                       kernel.shared_bytes, launch.shared_bytes, kMaxSharedBytes);
  }
  if (std::min({x, y, z, launch.cluster}) == 0 || x > INT32_MAX || std::max(y, z) > kMaxOuterBlocks ||
      launch.cluster > kMaxCluster || x % launch.cluster != 0) {
    return fmt::format("the grid is {} x {} x {} blocks in clusters of {}", x, y, z, launch.cluster);
  }
  return {};
}

void ResourceGate::check_launch(const std::string& subject, const KernelLaunch& launch, Report& report) {
  std::string& name = names_[launch.tag];
  if (name.empty()) name = kernel_name(launch.tag);
  const auto kernel = compiled_.find(name);
  if (kernel == compiled_.end())
    return report.fail({Gate::resources, subject, "ptxas did not report on " + name});
  launched_.emplace(name, launch);
  report.note(Gate::resources, subject, launch_problem(kernel->second, launch));
}

void ResourceGate::check_launches(const std::string& label, const Case& shape, Report& report) {
  DryRun dry_run;
  const Layout layout(shape);
  auto* nowhere = reinterpret_cast<std::byte*>(std::uintptr_t{1} << 40);
  const Views views = layout.views_at(nowhere, Device::cuda());
  std::vector<Window> windows = windows_of(shape);
  windows.push_back(shape.whole());
  for (const Window window : windows) {
    const Call call = shape.bind(shape.narrowed(views, 0, window));
    for (const std::string_view variant : call.variants()) {
      for (const int max_sms : {0, 1}) {
        Launch launch{.variant = variant, .max_sms = max_sms};
        launch.workspace = {nowhere + layout.bytes(), call.plan(launch).workspace_bytes};
        call.run(launch);
      }
      const std::string subject = fmt::format("{} {} on {} rows", label, variant, window.count);
      for (const KernelLaunch& launch : dry_run.launches) check_launch(subject, launch, report);
      dry_run.launches.clear();
    }
  }
}

void ResourceGate::check_kernels(bool complete, Report& report) const {
  for (const auto& [name, kernel] : compiled_) {
    if (!launched_.contains(name)) {
      if (!complete) continue;
      report.fail({Gate::resources, name, "no case launches this kernel"});
    }
    report.note(Gate::resources, name,
                kernel.serialises_wgmma ? "ptxas serialised its wgmma instructions" : "");
    if (recorded_ == nullptr) {
      report.postpone(Gate::resources, fmt::format("no resources are recorded for {}", report.toolchain));
      continue;
    }
    const std::string built = to_string(kernel);
    const std::string recorded = recorded_->contains(name) ? recorded_->at(name) : "nothing";
    report.note(Gate::resources, name,
                built == recorded ? "" : fmt::format("it has {}; the record has {}", built, recorded));
  }
  if (!complete || recorded_ == nullptr) return;
  for (const auto& [name, text] : *recorded_) {
    if (!compiled_.contains(name))
      report.fail({Gate::resources, name, "it is in the record, but not in the build"});
  }
}

void ResourceGate::run_controls(Report& report) const {
  if (launched_.empty()) return;
  const auto& [name, real_launch] = *launched_.begin();
  const KernelResources real{.registers = 128, .shared_bytes = 64};
  // Each starts from a kernel, record and launch that agree, and spoils one.
  const auto control = [&, &kernel_name = name, &start = real_launch](const char* title, const auto& spoil) {
    KernelResources kernel = real;
    KernelResources recorded = real;
    KernelLaunch launch{start.tag, {1, 1, 1}, 512, kMaxSharedBytes - real.shared_bytes, 1};
    const auto trial = [&] {
      const Section record{{kernel_name, to_string(recorded)}};
      ResourceGate gate({{kernel_name, kernel}}, &record);
      Report result;
      gate.check_launch(kernel_name, launch, result);
      gate.check_kernels(true, result);
      return result;
    };
    const bool starts_green = trial().passed();
    spoil(kernel, recorded, launch);
    report.add_control(title, Gate::resources, starts_green ? trial() : Report{});
  };
  control("a spill that the record lacks", [](auto& kernel, auto&, auto&) { kernel.spill_store_bytes = 4; });
  control("a wrong count of registers in the record",
          [](auto&, auto& recorded, auto&) { --recorded.registers; });
  control("serialised wgmma", [](auto& kernel, auto&, auto&) { kernel.serialises_wgmma = true; });
  control("a warp too many for the registers", [](auto&, auto&, auto& launch) { launch.threads += 32; });
  control("a byte too much shared memory", [](auto&, auto&, auto& launch) { ++launch.shared_bytes; });
}

}  // namespace samebits::contract
