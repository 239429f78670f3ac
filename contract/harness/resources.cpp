#include "harness/resources.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <sstream>

#include "core/kernel_set.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"

namespace samebits::contract {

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

namespace {

constexpr int kRegistersOfSm = 65536;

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

std::map<std::string, CompiledKernels> parse_ptxas_report(std::string_view report) {
  std::map<std::string, CompiledKernels> architectures;
  std::string compiling;
  std::string described;  // May be a function that the kernel calls.
  KernelResources* kernel = nullptr;
  std::istringstream lines{std::string(report)};
  for (std::string line; std::getline(lines, line);) {
    if (line.find("wgmma") != std::string::npos && line.find("serialized") != std::string::npos) {
      architectures["sm_90a"][name_after(line, "function '")].serialises_wgmma = true;
    } else if (line.find("Compiling entry function") != std::string::npos) {
      compiling = name_after(line, "function '");
      const std::size_t architecture = line.rfind("sm_");
      kernel = &architectures[line.substr(architecture, line.rfind('\'') - architecture)][compiling];
      if (kernel->registers > 0) refuse("two kernels are named {}", compiling);
    } else if (line.find("Function properties") != std::string::npos) {
      described = name_after(line, "properties for ");
    } else if (kernel == nullptr) {
      continue;
    } else if (line.find("bytes stack frame") != std::string::npos && described == compiling) {
      kernel->stack_bytes = number_before(line, " bytes stack frame");
      kernel->spill_store_bytes = number_before(line, " bytes spill stores");
      kernel->spill_load_bytes = number_before(line, " bytes spill loads");
    } else if (line.find(": Used ") != std::string::npos) {
      kernel->registers = number_before(line, " registers");
      kernel->shared_bytes = number_before(line, " bytes smem");
    }
  }
  return architectures;
}

Section as_section(const CompiledKernels& kernels) {
  Section section;
  for (const auto& [name, kernel] : kernels) section[name] = to_string(kernel);
  return section;
}

std::string launch_problem(const KernelResources& kernel, const KernelLaunch& launch, KernelSet set) {
  constexpr unsigned kMaxThreads = 1024;
  const unsigned max_cluster = set == KernelSet::hopper ? 8 : 1;
  const std::size_t max_shared = set == KernelSet::hopper ? kMaxSharedBytes : kPortableSharedBytes;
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
  if (kernel.shared_bytes + launch.shared_bytes > max_shared) {
    return fmt::format("{} static and {} dynamic bytes of shared memory are more than {}",
                       kernel.shared_bytes, launch.shared_bytes, max_shared);
  }
  if (std::min({x, y, z, launch.cluster}) == 0 || x > INT32_MAX || std::max(y, z) > kMaxOuterBlocks ||
      launch.cluster > max_cluster || x % launch.cluster != 0) {
    return fmt::format("the grid is {} x {} x {} blocks in clusters of {}", x, y, z, launch.cluster);
  }
  return {};
}

void ResourceGate::check_launch(const std::string& subject, const std::string& kernel,
                                const KernelLaunch& launch, KernelSet set, Report& report) const {
  const std::string problem =
      has(kernel) ? launch_problem(compiled_.at(kernel), launch, set) : kernel + " is not compiled";
  report.note(Gate::resources, subject, problem.empty() ? "" : fmt::format("{}: {}", architecture_, problem));
}

void ResourceGate::check_kernels(const std::set<std::string>& launched, bool complete, Report& report) const {
  for (const auto& [name, kernel] : compiled_) {
    const std::string subject = fmt::format("{} for {}", name, architecture_);
    if (!launched.contains(name)) {
      if (!complete) continue;
      report.fail({Gate::resources, subject, "no case launches this kernel"});
    }
    report.note(Gate::resources, subject,
                kernel.serialises_wgmma ? "ptxas serialised its wgmma instructions" : "");
    if (recorded_ == nullptr) {
      report.postpone(Gate::resources,
                      fmt::format("no resources are recorded for {}, {}", architecture_, report.toolchain));
      continue;
    }
    const std::string built = to_string(kernel);
    const std::string recorded = recorded_->contains(name) ? recorded_->at(name) : "nothing";
    report.note(Gate::resources, subject,
                built == recorded ? "" : fmt::format("it has {}; the record has {}", built, recorded));
  }
  if (!complete || recorded_ == nullptr) return;
  for (const auto& [name, text] : *recorded_) {
    if (!has(name))
      report.fail({Gate::resources, name, "it is in the record, but not in the build for " + architecture_});
  }
}

void run_resource_controls(Report& report) {
  struct Trial {
    KernelResources kernel{.registers = 128, .shared_bytes = 64};
    KernelResources recorded = kernel;
    KernelLaunch launch{"", {2, 1, 1}, 512, 0, 1};
    std::string launched = "kernel";
  };
  // Each starts from a kernel, record and launch that agree, and spoils one.
  const auto control = [&](const char* title, KernelSet set, void (*spoil)(Trial&)) {
    Trial trial;
    trial.launch.shared_bytes =
        (set == KernelSet::hopper ? kMaxSharedBytes : kPortableSharedBytes) - trial.kernel.shared_bytes;
    const auto attempt = [&] {
      const Section record{{"kernel", to_string(trial.recorded)}};
      const ResourceGate gate("a control", {{"kernel", trial.kernel}}, &record);
      Report result;
      gate.check_launch(title, trial.launched, trial.launch, set, result);
      gate.check_kernels({"kernel"}, true, result);
      return result;
    };
    const bool starts_green = attempt().passed();
    spoil(trial);
    report.add_control(title, Gate::resources, starts_green ? attempt() : Report{});
  };
  using enum KernelSet;
  control("a spill that the record lacks", hopper, [](Trial& t) { t.kernel.spill_store_bytes = 4; });
  control("a wrong count of registers in the record", hopper, [](Trial& t) { --t.recorded.registers; });
  control("serialised wgmma", hopper, [](Trial& t) { t.kernel.serialises_wgmma = true; });
  control("a warp too many for the registers", hopper, [](Trial& t) { t.launch.threads += 32; });
  control("a byte too much shared memory", hopper, [](Trial& t) { ++t.launch.shared_bytes; });
  control("a byte too much for a consumer card", portable, [](Trial& t) { ++t.launch.shared_bytes; });
  control("a cluster in the portable set", portable, [](Trial& t) { t.launch.cluster = 2; });
  control("a Hopper kernel in the portable set", portable, [](Trial& t) { t.launched = "another"; });
}

}  // namespace samebits::contract
