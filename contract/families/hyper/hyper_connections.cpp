#include "samebits/hyper_connections.hpp"

#include <fmt/core.h>

#include <cmath>

#include "families/families.hpp"
#include "families/hyper/hyper_bound.hpp"
#include "samebits/dense.hpp"
#include "samebits/norm.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr float kEpsilon = 1e-6F;
constexpr std::int64_t kStreams = kHyperStreams;

Operand injection_of(std::int64_t rows) {
  return input("injection", f32, {rows, kStreams}, bell(0.3F, 1.0F)).by_row().spaced(1);
}

Case inject_case(std::int64_t rows, std::int64_t width, DType dtype, bool adds) {
  const Dims shape{rows, kStreams, width};
  Case result{
      .name = fmt::format("m{}_h{}_{}", rows, width, adds ? "add" : "copy"),
      .operands = {(adds ? state("streams", f32, shape) : output("streams", f32, shape)).by_row().spaced(4),
                   input("y", dtype, {rows, width}).with({{1, -kNan}, {2, kInfinity}}).by_row().spaced(8)},
      .bind =
          [](const Views& v) {
            return HyperInject{v["streams"], v["y"], v.find("injection")};
          },
      .reference = hyper_inject_expectations,
      .small = true};
  if (adds) result.operands.push_back(injection_of(rows));
  return result;
}

Case gates_case(std::int64_t rows, std::int64_t rank, DType dtype, bool injects) {
  Case result{
      .name = fmt::format("m{}_r{}", rows, rank),
      .operands = {input("down_sums", f32, {rows, rank}, bell(12)).with({{1, kNan}}).by_row().spaced(3),
                   output("low", dtype, {rows, rank}).by_row().spaced(1, 1)},
      .bind =
          [](const Views& v) {
            return HyperGates{v["down_sums"], v["low"], v.find("inject_sums"), v.find("injection")};
          },
      .reference = hyper_gates_expectations,
      .small = true};
  if (injects) {
    result.operands.push_back(
        input("inject_sums", f32, {rows, kStreams}, bell(12)).with({{2, kNan}}).by_row());
    result.operands.push_back(output("injection", f32, {rows, kStreams}).by_row().spaced(2));
  }
  return result;
}

Case mean_case(std::int64_t rows, std::int64_t width, DType logits, DType normed, DType out,
               float deviation) {
  const Dims shape{rows, kStreams, width};
  return {.name = fmt::format("m{}_h{}", rows, width),
          .operands = {input("logits", logits, shape, bell(deviation))
                           .with({{0, -kNan}, {1, kInfinity}, {2, -kInfinity}, {3, -0.0F}, {4, -80.0F}})
                           .by_row(),
                       input("normed", normed, shape).by_row().spaced(8),
                       output("out", out, {rows, width}).by_row().spaced(8)},
          .bind =
              [](const Views& v) {
                return HyperMean{v["logits"], v["normed"], v["out"]};
              },
          .reference = hyper_mean_expectations,
          .small = true};
}

struct MixShape {
  std::int64_t rows;
  std::int64_t width;
  std::int64_t rank;
  DType weights = bf16;
  DType others = f32;  // Of y, the norm's weight and the output.
  bool first = false;  // It has no y.
  bool last = false;   // It has no inject projection.
};

Case mix_case(const MixShape& shape) {
  const std::int64_t rows = shape.rows;
  const std::int64_t width = shape.width;
  const std::int64_t depth = kStreams * width;
  const auto weight = [&](const char* name, std::int64_t n, std::int64_t k) {
    return input(name, shape.weights, {n, k}, bell(4 / std::sqrt(static_cast<float>(k)))).spaced(8);
  };
  const Dims streams{rows, kStreams, width};
  Case result{.name = fmt::format("m{}_h{}_r{}", rows, width, shape.rank),
              .operands = {(shape.first ? input("streams", f32, streams) : state("streams", f32, streams))
                               .with({{depth + 5, kNan}})
                               .by_row()
                               .spaced(4),
                           input("norm_weight", shape.others, {kStreams, width}, bell(0.2F, 1.0F)),
                           weight("down", shape.rank, depth), weight("up", depth, shape.rank),
                           output("out", shape.others, {rows, width}).by_row().spaced(8)},
              .bind =
                  [](const Views& v) {
                    return HyperMix{v["streams"],
                                    v["norm_weight"],
                                    v["down"],
                                    v["up"],
                                    v["out"],
                                    v.find("y"),
                                    v.find("injection"),
                                    v.find("inject"),
                                    v.find("next_injection"),
                                    kEpsilon};
                  },
              .reference = [](const Views& v) { return hyper_mix_expectations(v, kEpsilon); },
              .small = width <= 256};
  if (!shape.first) {
    result.operands.push_back(input("y", shape.others, {rows, width}).by_row());
    result.operands.push_back(injection_of(rows));
  }
  if (!shape.last) {
    result.operands.push_back(weight("inject", kStreams, depth));
    result.operands.push_back(output("next_injection", f32, {rows, kStreams}).by_row().spaced(1));
  }
  return result;
}

void inject_twice(HyperInject op, Session& session) {
  session.run(op);
  session.run(op);
}

void inject_from_down(HyperGates op, Session& session) {
  op.inject_sums = op.down_sums.slice(1, 0, kStreams);
  session.run(op);
}

void gate_the_logits(HyperMean op, Session& session) { session.run(HyperMean{op.normed, op.logits, op.out}); }

// The output by the separate steps, whose down projection is one chain through all the streams.
void one_chain(HyperMix op, Session& session) {
  session.run(op);
  const std::int64_t rows = op.out.shape[0];
  const TensorView normed = session.scratch(op.down.dtype, op.streams.shape);
  const TensorView sums = session.scratch(f32, {rows, op.down.shape[0]});
  const TensorView low = session.scratch(op.down.dtype, sums.shape);
  const TensorView logits = session.scratch(f32, op.streams.shape);
  session.run(RmsNorm{.x = op.streams, .weight = op.norm_weight, .out = normed, .epsilon = op.epsilon});
  session.run(DenseGemm{normed.reshape({rows, op.down.shape[1]}), op.down, sums});
  session.run(HyperGates{sums, low});
  session.run(DenseGemm{low, op.up, logits.reshape({rows, op.up.shape[0]})});
  session.run(HyperMean{logits, normed, op.out});
}

void one_chain_for_few_rows(HyperMix op, Session& session) {
  op.out.shape[0] < 128 ? one_chain(op, session) : session.run(op);
}

void inject_afterwards(HyperMix op, Session& session) {
  const HyperInject late{op.streams, *op.y, op.injection};
  op.y = op.injection = std::nullopt;
  session.run(op);
  session.run(late);
}

void inject_by_down(HyperMix op, Session& session) {
  op.inject = op.down.slice(0, 0, kStreams);
  session.run(op);
}

}  // namespace

Spec hyper_inject_spec() {
  return {HyperInject::kName,
          {inject_case(19, 136, f32, true), inject_case(5, 2560, bf16, true), inject_case(19, 8, f16, false),
           inject_case(5, 2560, f32, false)},
          {{"the output added twice", Gate::accuracy, "m19_h136_add", inject_twice}}};
}

Spec hyper_gates_spec() {
  return {HyperGates::kName,
          {gates_case(19, 320, f32, true), gates_case(33, 5, bf16, true), gates_case(7, 32, f16, false)},
          {{"injection taken from the down projection", Gate::accuracy, "m19_r320", inject_from_down}}};
}

Spec hyper_mean_spec() {
  return {HyperMean::kName,
          {mean_case(19, 136, f32, bf16, f32, 40), mean_case(33, 2560, f32, f32, f32, 4),
           mean_case(7, 8, bf16, f16, bf16, 4), mean_case(5, 128, f16, f16, f16, 4)},
          {{"logits and streams swapped", Gate::accuracy, "m19_h136", gate_the_logits}}};
}

Spec hyper_mix_spec() {
  Spec spec{
      HyperMix::kName,
      {mix_case({.rows = 19, .width = 128, .rank = 32}), mix_case({.rows = 5, .width = 2560, .rank = 320}),
       mix_case({.rows = 450, .width = 64, .rank = 16, .weights = f16, .others = f16, .last = true}),
       mix_case({.rows = 270, .width = 256, .rank = 176, .weights = f16}),
       mix_case({.rows = 67, .width = 576, .rank = 80, .others = bf16, .first = true}),
       mix_case({.rows = 17, .width = HyperMix::kMaxWidth, .rank = 16})},
      {{"one chain through all streams", Gate::bits, "m270_h256_r176", one_chain},
       {"one chain below 128 rows", Gate::invariance, "m270_h256_r176", one_chain_for_few_rows},
       {"the norm taken before the injection", Gate::accuracy, "m19_h128_r32", inject_afterwards},
       {"injection taken from the down projection", Gate::accuracy, "m19_h128_r32", inject_by_down}}};
  spec.products = Products::sixteen_bit;
  return spec;
}

}  // namespace samebits::contract
