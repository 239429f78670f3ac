#include "samebits/hardware.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "core/dry_run.hpp"
#include "core/has_cuda.hpp"
#include "core/kernel_set.hpp"
#include "core/portable.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

// Lives as long as the program, and has no destructor to race with other threads at exit.
constexpr std::initializer_list<int> kPortableCapabilities = {SAMEBITS_PORTABLE_CAPABILITIES};

bool has_portable_code_for(int capability) {
  return std::ranges::find(kPortableCapabilities, capability) != kPortableCapabilities.end();
}

bool forced_by_environment() {
  const char* text = std::getenv("SAMEBITS_PORTABLE");
  const std::string_view value = text == nullptr ? "" : text;
  if (!value.empty() && value != "0" && value != "1")
    refuse("SAMEBITS_PORTABLE must be 0 or 1, but is '{}'", value);
  return value == "1";
}

std::atomic<bool>& portable_is_forced() {
  static std::atomic<bool> forced{forced_by_environment()};
  return forced;
}

}  // namespace

bool has_kernels_for(int capability) {
  if (DryRun::active() != nullptr) return kHasCuda;
  return kHasCuda && (capability == kHopperCapability || has_portable_code_for(capability));
}

KernelSet kernel_set(Device gpu) {
  if (!gpu.is_cuda()) throw DeviceError("the CPU runs twins, and has no kernel set");
  require_usable(gpu);
  const bool is_hopper = gpu_info(gpu.index).compute_capability == kHopperCapability;
  return is_hopper && !portable_is_forced() ? KernelSet::hopper : KernelSet::portable;
}

void force_portable_kernels(bool forced) { portable_is_forced() = forced; }

std::string arithmetic_profile(Device device) {
  if (!device.is_cuda() || !is_portable(device)) return "hopper";
  return fmt::format("portable-sm_{}", gpu_info(device.index).compute_capability);
}

std::vector<std::string> compiled_architectures() {
  if (!kHasCuda) return {};
  std::vector<std::string> names{"sm_90a"};
  for (const int capability : kPortableCapabilities) names.push_back(fmt::format("sm_{}", capability));
  return names;
}

}  // namespace samebits
