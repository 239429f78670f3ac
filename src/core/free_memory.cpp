#include "core/free_memory.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#include "core/gpu.hpp"
#endif

namespace samebits {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kKiB = 1024;

// The number after the word `key` in one of Linux's files of figures. With no key, the file is that number.
std::optional<std::size_t> figure(const fs::path& file, std::string_view key = {}) {
  std::ifstream stream(file);
  for (std::string word; word != key && stream >> word;) continue;
  std::size_t value = 0;
  return stream >> value ? std::optional(value) : std::nullopt;
}

std::size_t physical_bytes() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

std::size_t host_bytes() {
  std::size_t least = figure("/proc/meminfo", "MemAvailable:").value_or(physical_bytes() / kKiB) * kKiB;
  const auto hold_to = [&](std::optional<std::size_t> limit, std::size_t used) {
    if (limit) least = std::min(least, *limit - std::min(*limit, used));
  };
  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0)
      hold_to(limit.rlim_cur, figure("/proc/self/status", key).value_or(0) * kKiB);
  }
  // A cgroup's usage includes cached files, which make way. Its parents' limits hold too.
  const fs::path root = "/sys/fs/cgroup";
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (fs::path group = line.substr(4);; group = group.parent_path()) {
      hold_to(figure(root / group / "memory.max"), figure(root / group / "memory.stat", "anon").value_or(0));
      if (!group.has_relative_path()) break;
    }
  }
  hold_to(figure(root / "memory/memory.limit_in_bytes"),  // The same in version 1 of cgroups.
          figure(root / "memory/memory.stat", "total_rss").value_or(0));
  return least;
}

struct GpuMemory {
  std::size_t free = 0;
  std::size_t total = 0;
};

GpuMemory gpu_memory([[maybe_unused]] Device device) {
  GpuMemory memory;
#if SAMEBITS_HAS_CUDA
  const CurrentDevice current(device);
  cuda_check(cudaMemGetInfo(&memory.free, &memory.total), "asking for the GPU's free memory");
#endif
  return memory;
}

}  // namespace

std::size_t obtainable_bytes(Device device) {
  return device.is_cuda() ? gpu_memory(device).free : host_bytes();
}

std::size_t installed_bytes(Device device) {
  return device.is_cuda() ? gpu_memory(device).total : physical_bytes();
}

}  // namespace samebits
