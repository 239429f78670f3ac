// What cutting K into other numbers of segments would gain or cost. docs/dispatch.md has the method.
#include <fmt/core.h>

#include <array>
#include <charconv>

#include "bench/commands.hpp"
#include "bench/families/gemm/exl3.hpp"
#include "bench/sweep.hpp"
#include "core/text_file.hpp"
#include "ops/gemm/exl3/kernels/launches.hpp"
#include "samebits/activation.hpp"
#include "samebits/dense.hpp"

#if SAMEBITS_HAS_CUDA
namespace samebits::bench {
namespace {

struct Size {
  std::int64_t n, k;
};

constexpr std::array<Size, 4> kSizes{{{4096, 4096}, {14336, 4096}, {4096, 14336}, {1024, 4096}}};
constexpr Size kNarrowGemm{576, 7168};
constexpr std::array kSegmentCounts{1, 2, 4, 8, 16};
constexpr int kPrefillRows = 2048;

bool is_plausible(const exl3::LaunchPlan& launch_plan, std::int64_t rows) {
  if (rows == 1) return launch_plan.tile_rows == 8 || launch_plan.tile_rows == 32;
  if (rows == kPrefillRows) return launch_plan.tile_rows >= 128;
  return launch_plan.tile_rows >= 16 && launch_plan.tile_rows <= rows && !launch_plan.transforms_input;
}

Problem exl3_problem(Pools& pools, std::int64_t m, Size size, int segments) {
  const Exl3Layers layers(pools, {Exl3Codebook::mul1, 4, m, size.n, size.k});
  const auto cut = [=](int index) {
    exl3::Problem call = exl3::problem_of(layers(index % layers.rotation.copies));
    const int k_blocks = ceil_div(call.weights.k_blocks, segments);
    call.segments = {ceil_div(call.weights.k_blocks, k_blocks), k_blocks};
    return call;
  };
  Problem problem{.rotation = layers.rotation, .work = layers.work, .outputs = {{layers.common.out}}};
  std::size_t bytes = 0;
  for (const exl3::Schedule& schedule : exl3::linear_schedules()) {
    if (schedule.sets == Sets::portable) continue;
    if (!is_plausible(schedule.launch_plan, m) || !schedule.takes(cut(0))) continue;
    problem.variants.push_back(schedule.name);
    bytes = std::max(bytes, exl3::workspace_bytes(cut(0), schedule.launch_plan));
  }
  const std::span workspace = pools.workspace(bytes);
  problem.launch = [=](int index, std::string_view variant, Stream stream) {
    const auto schedule = std::ranges::find(exl3::linear_schedules(), variant, &exl3::Schedule::name);
    exl3::launch_in_parts(cut(index), schedule->launch_plan, schedule->product,
                          {.stream = stream, .workspace = workspace});
  };
  return problem;
}

// Segments side by side are a GEMM that much wider and shallower. SwiGlu stands in for the launch that would
// add their sums: it reads each of them once.
Problem gemm_problem(Pools& pools, std::int64_t m, Size size, int segments) {
  const std::int64_t n = size.n * segments;
  const std::int64_t k = size.k / segments;
  const Rotation rotation = Rotation::of_weights(2 * n * k);
  const Copies b = pools.random(DType::bf16, {n, k}, rotation.copies);
  const TensorView a = pools.random(DType::bf16, {m, k})[0];
  const TensorView out = pools.scratch(segments > 1 ? DType::f32 : DType::bf16, {m, n})[0];
  Problem problem = make_problem(pools, rotation, {2.0 * n * k, 2.0 * m * n * k}, {{out}}, [=](int copy) {
    return DenseGemm{.a = a, .b = b[copy], .out = out, .constant_weights = true};
  });
  if (segments == 1) return problem;
  const SwiGlu reader{out.slice(1, 0, n / 2), out.slice(1, n / 2, n / 2),
                      pools.scratch(DType::bf16, {m, n / 2})[0]};
  problem.launch = [reader, gemm = problem.launch](int index, std::string_view variant, Stream stream) {
    gemm(index, variant, stream);
    run(reader, {.stream = stream});
  };
  return problem;
}

// From a name such as "tile_128x192x1".
bool has_room_for_totals(std::string_view variant) {
  constexpr std::string_view kStart = "tile_";
  if (!variant.starts_with(kStart)) return false;
  const char* end = variant.data() + variant.size();
  int rows = 0;
  int columns = 0;
  std::from_chars(std::from_chars(variant.data() + kStart.size(), end, rows).ptr + 1, end, columns);
  return rows * columns <= 128 * 192;
}

}  // namespace

int run_segments(const Options& options, const Machine& machine, std::ostream& out) {
  CaseTable results = options.out.empty() ? CaseTable() : CaseTable::open(options.out, "segments");
  bool failed = false;
  const auto report = [&](std::string_view op, std::int64_t m, Size size, const std::string& segments,
                          const Problem& problem) {
    const std::string name = fmt::format("{}m{}_n{}_k{}_s{}", op, m, size.n, size.k, segments);
    const SweptCase swept = sweep(machine.timer, name, problem);
    machine.pools.reclaim();
    for (const std::string& failure : swept.failures) out << fmt::format("{} FAILED: {}\n", name, failure);
    failed = failed || !swept.failures.empty();
    if (swept.finalists.empty()) return results.erase(name);
    const auto& [variant, timing] = swept.finalists[0];
    out << fmt::format("{:<46} {:<22} {:>8.2f} us {:>5.1f}%\n", name, variant, timing.us, 100 * timing.spread)
        << std::flush;
    results.put({{"case", name},
                 {"segments", segments},
                 {"us", fmt::format("{:.3f}", timing.us)},
                 {"variant", std::string(variant)},
                 {"spread", fmt::format("{:.3f}", timing.spread)},
                 {"card", machine.card}});
  };
  const auto report_counts = [&](std::string_view op, std::int64_t m, Size size, const auto& make) {
    for (const int count : kSegmentCounts)
      report(op, m, size, std::to_string(count), make(machine.pools, m, size, count));
  };
  const auto report_gemm = [&](Size size) {
    for (const int m : {1, 64}) report_counts("bf16_gemm/", m, size, gemm_problem);
    report("bf16_gemm/", kPrefillRows, size, "1", gemm_problem(machine.pools, kPrefillRows, size, 1));
    Problem roomy = gemm_problem(machine.pools, kPrefillRows, size, 1);
    std::erase_if(roomy.variants, std::not_fn(has_room_for_totals));
    report("bf16_gemm/", kPrefillRows, size, "2+", roomy);
  };

  out << machine.card << '\n';
  for (const Size size : kSizes) {
    for (const int m : {1, 64, kPrefillRows}) report_counts("exl3_linear/mul1_b4_", m, size, exl3_problem);
  }
  for (const Size size : kSizes) report_gemm(size);
  report_gemm(kNarrowGemm);
  if (!options.out.empty()) write_text_file(options.out, results.text());
  return failed ? 1 : 0;
}

}  // namespace samebits::bench
#endif
