// The benchmark's surroundings on a CPU: pools in host memory, and a timer that reports what a test tells it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "bench/cases.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {

// Only the start of each chunk gets values, so the rest costs neither time nor memory.
inline bench::Pools cpu_pools(std::int64_t random_values = 0) {
  const auto make_random = [=](DType dtype, const Dims& shape, std::uint64_t seed, float /*mean*/,
                               float deviation) {
    Tensor chunk(dtype, shape);
    TensorView start = chunk.view().slice(0, 0, random_values);
    if (dtype == DType::i16) start.dtype = DType::f16;  // Any bits make a trellis.
    copy(random_tensor(start.dtype, {random_values}, seed, deviation), start);
    return chunk;
  };
  return {Device::cpu(), make_random, 1 << 30};
}

struct FakeVariant {
  double screened_us = 10;
  std::vector<bench::Timing> timings{{10, 0}};  // One for each time it is timed; the last stays.
  std::uint64_t checksum = 1;
  std::string failure;
};

class FakeTimer : public bench::Timer {
 public:
  struct Call {
    std::vector<std::string_view> names;
    int launches;
    int replays;
    std::chrono::milliseconds rest;
  };

  std::vector<bench::Timing> time(std::span<const bench::Workload> workloads, int replays,
                                  std::chrono::milliseconds rest) override {
    calls.push_back({{}, workloads[0].launches, replays, rest});
    std::vector<bench::Timing> results;
    for (const bench::Workload& workload : workloads) {
      calls.back().names.push_back(workload.name);
      std::vector<bench::Timing>& timings = variants[workload.name].timings;
      results.push_back(timings.front());
      if (timings.size() > 1) timings.erase(timings.begin());
    }
    return results;
  }

  std::vector<bench::Screening> screen(std::span<const bench::Workload> workloads,
                                       const bench::Outputs& /*outputs*/) override {
    std::vector<bench::Screening> results;
    for (const bench::Workload& workload : workloads) {
      const FakeVariant& variant = variants[workload.name];
      results.push_back({variant.screened_us, variant.checksum, variant.failure});
    }
    return results;
  }

  std::map<std::string_view, FakeVariant> variants;
  std::vector<Call> calls;
};

// It has the variants a, b and c, and takes 5 us at the limit.
inline bench::Case fake_case(const std::string& name, std::int64_t rows, std::int64_t width,
                             bool right = true) {
  const auto make = [=](bench::Pools& pools) {
    return bench::Problem{.key = TuningKey{"toy", rows, {{{"width", width}}}},
                          .variants = {"a", "b", "c"},
                          .default_variant = "a",
                          .rotation = {.copies = 13},
                          .work = {.bytes = 15.7e6, .flops = 1e9},
                          .outputs = {{pools.scratch(DType::u8, {1})[0]}},
                          .launch = [](int, std::string_view, Stream) {},
                          .matches_twin = [=] { return right; },
                          .controls = [] { return std::vector<bench::Launcher>(1); }};
  };
  return {"toys", name, true, make};
}

}  // namespace samebits::testing
