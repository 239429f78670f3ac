#include "bench/profile.hpp"

#include "core/refuse.hpp"

#if SAMEBITS_HAS_CUDA && __has_include(<cupti_activity.h>)
#include <cupti_activity.h>
#include <cxxabi.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <regex>
#include <utility>

#include "core/cuda_check.hpp"

// One of the library's functions, with the type that its header gives.
#define CUPTI(name) reinterpret_cast<decltype(&cupti##name)>(symbol("cupti" #name))

namespace samebits::bench {
namespace {

struct Traced {
  std::string symbol;
  std::string grid;
  std::uint64_t start_ns;
  std::uint64_t end_ns;
};

// CUPTI's callbacks take no context, and may come on a thread of its own.
std::mutex trace_mutex;
std::vector<Traced> trace;

void* symbol(const char* name) {
  static void* const library = []() -> void* {
    for (const char* folder :
         {"", SAMEBITS_CUDA_LIBRARIES "/", "/usr/local/cuda/lib64/", "/usr/local/cuda/extras/CUPTI/lib64/"}) {
      const std::string file = fmt::format("{}libcupti.so.{}", folder, CUDART_VERSION / 1000);
      if (void* found = dlopen(file.c_str(), RTLD_LAZY)) return found;
    }
    return nullptr;
  }();
  void* found = library == nullptr ? nullptr : dlsym(library, name);
  if (found == nullptr) refuse("--profile needs libcupti.so.{} on the library path", CUDART_VERSION / 1000);
  return found;
}

void check(CUptiResult status) {
  if (status != CUPTI_SUCCESS) refuse("--profile: CUPTI failed with status {}", static_cast<int>(status));
}

void lend_buffer(std::uint8_t** buffer, std::size_t* size, std::size_t* max_records) {
  *size = std::size_t{1} << 20;
  *buffer = static_cast<std::uint8_t*>(std::calloc(*size, 1));
  *max_records = 0;
}

void take_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer, std::size_t /*size*/,
                 std::size_t filled) {
  const std::scoped_lock lock(trace_mutex);
  for (CUpti_Activity* record = nullptr;
       CUPTI(ActivityGetNextRecord)(buffer, filled, &record) == CUPTI_SUCCESS;) {
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel10*>(record);
    const auto [x, y, z] = std::array{+kernel.gridX, +kernel.gridY, +kernel.gridZ};
    trace.push_back({kernel.name == nullptr ? "?" : kernel.name, fmt::format("{}x{}x{}", x, y, z),
                     +kernel.start, +kernel.end});
  }
  std::free(buffer);
}

std::vector<Traced> trace_of(const std::function<void()>& step) {
  step();
  cuda_check(cudaDeviceSynchronize(), "waiting for the GPU");
  check(CUPTI(ActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  const std::scoped_lock lock(trace_mutex);
  return std::exchange(trace, {});
}

// Without namespaces and parameters.
std::string short_name(const std::string& mangled) {
  const std::unique_ptr<char, decltype(&std::free)> full(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), &std::free);
  static const std::regex noise(R"(^void |\(anonymous namespace\)::|samebits::)");
  const std::string name = std::regex_replace(full ? full.get() : mangled, noise, "");
  return name.substr(0, name.rfind('('));
}

}  // namespace

void require_profiler() { check(CUPTI(ActivityRegisterCallbacks)(lend_buffer, take_buffer)); }

std::vector<KernelTime> profile_kernels(const std::function<void()>& step) {
  require_profiler();
  cuda_check(cudaDeviceSynchronize(), "waiting for the GPU");
  check(CUPTI(ActivityEnable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
  std::vector<Traced> kernels;
  for (int run = 0; run < kProfiledRuns; ++run) kernels = trace_of(step);
  check(CUPTI(ActivityDisable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
  if (kernels.empty()) refuse("--profile: CUPTI traced no kernel");

  std::ranges::sort(kernels, {}, &Traced::end_ns);
  std::map<std::pair<std::string, std::string>, KernelTime> by_launch;
  std::uint64_t previous_ns = kernels.front().start_ns;
  for (const Traced& kernel : kernels) {
    KernelTime& sum = by_launch[{kernel.symbol, kernel.grid}];
    if (sum.launches++ == 0) sum.name = fmt::format("{} <<<{}>>>", short_name(kernel.symbol), kernel.grid);
    sum.us += static_cast<double>(kernel.end_ns - std::exchange(previous_ns, kernel.end_ns)) / 1e3;
  }
  std::vector<KernelTime> times;
  times.reserve(by_launch.size());
  for (auto& [launch, sum] : by_launch) times.push_back(std::move(sum));
  std::ranges::sort(times, std::greater(), &KernelTime::us);
  return times;
}

}  // namespace samebits::bench
#else
namespace samebits::bench {

void require_profiler() { refuse("--profile needs a build with CUDA and CUPTI's headers"); }

std::vector<KernelTime> profile_kernels(const std::function<void()>& /*step*/) {
  require_profiler();
  return {};
}

}  // namespace samebits::bench
#endif
