// A delta net in the middle of its sequences, with FP8 output. Each launch finds its state in DRAM.
#include <fmt/core.h>

#include "bench/cases.hpp"
#include "ops/deltanet/op.hpp"

namespace samebits::bench {
namespace {

using enum DType;

constexpr std::int64_t kKeyHeads = 16;
// The first token ends a chunk. That is the dearest step of decoding: it replays 15, and writes the state.
constexpr std::int32_t kContext = 1039;

// Copies that each start with the same random values.
Copies updated_copies(Pools& pools, Outputs& outputs, DType dtype, const Dims& shape, int copies) {
  const TensorView first_values = pools.random(dtype, shape, 1, {0, 0.1F})[0];
  const Copies own = pools.scratch(dtype, shape, copies);
  outputs.written.push_back(own[0]);
  for (int copy = 0; copy < copies; ++copy) outputs.updated.emplace_back(first_values, own[copy]);
  return own;
}

template <class Op>
Problem make(Pools& pools, std::int64_t heads, std::int32_t requests, std::int32_t rows_each) {
  constexpr bool kByChannel = std::is_same_v<Op, ChannelDeltaNet>;
  const auto list = [&](std::int32_t count, std::int32_t first, std::int32_t step, std::int32_t period) {
    std::vector<std::int32_t> values(count);
    for (std::int32_t i = 0; i < count; ++i) values[i] = first + i % period * step;
    return pools.indices(values);
  };
  const std::int32_t rows = requests * rows_each;
  const std::int64_t width = heads * kDeltaHeadSize;
  const std::int64_t channels = 2 * (kByChannel ? heads : kKeyHeads) * kDeltaHeadSize + width;
  const std::int64_t decays = kByChannel ? width : heads;
  const TensorView q = pools.scratch(e4m3, {rows, width})[0];
  const TensorView scale = pools.scratch(f32, {rows, heads})[0];
  const GatedDeltaNet op{.qkv = pools.random(bf16, {rows, channels})[0],
                         .z = pools.random(bf16, {rows, width})[0],
                         .a = pools.random(bf16, {rows, decays})[0],
                         .b = pools.random(bf16, {rows, heads})[0],
                         .conv_weight = pools.random(bf16, {channels, kConvTaps})[0],
                         .a_log = pools.random(f32, {heads})[0],
                         .dt_bias = pools.random(bf16, {decays})[0],
                         .norm_weight = pools.random(bf16, {kDeltaHeadSize})[0],
                         .qo_indptr = list(requests + 1, 0, rows_each, requests + 1),
                         .positions = list(rows, kContext, 1, rows_each),
                         .states = list(requests, 0, 1, requests),
                         .settled_before = list(requests, kContext, 0, 1),
                         .settled_after = list(requests, kContext + rows_each, 0, 1),
                         .output = {.q = q, .scale = scale}};

  const Dims shape = delta_matrices_shape(requests, heads);
  const std::int64_t state_bytes = 4 * shape.product();
  const Rotation rotation = Rotation::of_weights(state_bytes);
  Outputs outputs{.written = {q, scale}};
  const Copies matrices = updated_copies(pools, outputs, f32, shape, rotation.copies);
  const Copies history = updated_copies(pools, outputs, bf16,
                                        kByChannel ? channel_history_shape(requests, heads, 0)
                                                   : delta_history_shape(requests, kKeyHeads, heads, 0),
                                        rotation.copies);
  const Work work{.bytes = static_cast<double>(2 * state_bytes + rows * (2 * channels + 3 * width))};
  return make_problem(pools, rotation, work, outputs, [=](int copy) {
    GatedDeltaNet own = op;
    own.matrices = matrices[copy];
    own.history = history[copy];
    return Op{own};
  });
}

template <class Op, int... Heads>
std::vector<Case> cases() {
  std::vector<Case> list;
  for (const std::int64_t heads : {Heads...}) {
    const auto add = [&](std::int32_t requests, std::int32_t rows_each) {
      list.push_back({.family = std::string(Op::kName),
                      .name = fmt::format("{}/b{}_q{}_v{}", Op::kName, requests, rows_each, heads),
                      .make = [=](Pools& pools) { return make<Op>(pools, heads, requests, rows_each); }});
    };
    for (const std::int32_t rows_each : {1, 4, 16, 32, 64, 512, 4096}) add(1, rows_each);
    for (const std::int32_t requests : {4, 16, 64}) {
      for (const std::int32_t rows_each : {1, 4, 32}) add(requests, rows_each);
    }
  }
  return list;
}

const Registration kCases(GatedDeltaNet::kName, cases<GatedDeltaNet, 32, 48>);
const Registration kChannelCases(ChannelDeltaNet::kName, cases<ChannelDeltaNet, 64>);

}  // namespace
}  // namespace samebits::bench
