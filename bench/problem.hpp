// A case with its operands in place, in a form that hides which op it is.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "bench/pools.hpp"
#include "bench/timer.hpp"
#include "core/tuning_key.hpp"
#include "samebits/op.hpp"

namespace samebits::bench {

// An H100's dense tensor-core rates, in TFLOP/s.
inline constexpr double kPeak16Bit = 800;
inline constexpr double kPeak8Bit = 1600;

// What one launch cannot avoid.
struct Work {
  double bytes = 0;
  double flops = 0;
  double peak_tflops = kPeak16Bit;

  // On an H100.
  [[nodiscard]] double limit_us() const;
};

// How the launches of a graph come to find their data cold. Launch i takes copy i % copies.
struct Rotation {
  int copies = 1;
  bool flush_l2 = false;  // Before each replay. No copy is then used twice in a graph.

  // Over more than 200 MB of weights, of which a launch reads `bytes`.
  static Rotation of_weights(std::int64_t bytes);
  // Each launch has its own `bytes` of input.
  static Rotation of_inputs(std::int64_t bytes);

  // How many launches of `launch_us` make a graph of about `graph_us`, in whole rotations of the weights.
  [[nodiscard]] int launches(double graph_us, double launch_us) const;
};

struct Problem {
  std::optional<TuningKey> key;
  std::vector<std::string_view> variants;
  std::string_view default_variant;
  Rotation rotation;
  Work work;
  Outputs outputs;
  // An empty variant leaves the choice to dispatch.
  std::function<void(int index, std::string_view variant, Stream stream)> launch;
  // Whether the outputs hold the twin's bits after launch 0. A case that is only swept needs none.
  std::function<bool()> matches_twin;
  // The same work by cuBLASLt, if it has such an op.
  std::function<std::vector<Launcher>()> controls;

  [[nodiscard]] Workload workload(std::string_view variant, int launches) const;
};

// `op_on(copy)` returns the op for that copy of the data.
template <class OpOn>
Problem make_problem(Pools& pools, Rotation rotation, Work work, const Outputs& outputs, OpOn op_on) {
  const auto op = op_on(0);
  Problem problem{.variants = variants(op),
                  .default_variant = plan(op).variant,
                  .rotation = rotation,
                  .work = work,
                  .outputs = outputs};
  problem.key = tuning_key(op);
  std::size_t bytes = 0;
  for (const std::string_view variant : problem.variants)
    bytes = std::max(bytes, plan(op, {.variant = variant}).workspace_bytes);
  const std::span workspace = pools.workspace(bytes);
  problem.launch = [=](int index, std::string_view variant, Stream stream) {
    run(op_on(index % rotation.copies), {.stream = stream, .workspace = workspace, .variant = variant});
  };
  return problem;
}

}  // namespace samebits::bench
