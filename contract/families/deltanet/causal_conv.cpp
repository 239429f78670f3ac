#include <fmt/core.h>

#include "families/deltanet/recurrent_batch.hpp"
#include "families/families.hpp"
#include "reference/deltanet.hpp"
#include "samebits/deltanet.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Values = std::vector<double>;

struct Shape {
  RecurrentBatch batch;
  std::int64_t channels;
  int dilation;
  DType in, out;
  bool accumulate = false;
};

Values magnitudes(Values values) {
  for (double& value : values) value = std::abs(value);
  return values;
}

std::vector<Expectation> expectations(const Views& v, const Shape& shape) {
  const RecurrentInputs inputs(shape.batch, values_of(v["x"]), v["history"]);
  const Values weight = values_of(v["weight"]);
  const Values zeros(v["x"].elements());
  Expectation out{"out", shape.accumulate ? values_of(v["out"]) : zeros, zeros};
  for (int row = 0; row < shape.batch.rows(); ++row) {
    const int index = row / shape.batch.rows_each;
    const RecurrentBatch::Request request = shape.batch.request(0, index);
    if (request.is_padding) continue;
    const auto before = [&](int tokens) {
      return inputs.at(index, request.first + row % shape.batch.rows_each - tokens);
    };
    const Values sums = reference::causal_taps(before, weight, shape.dilation);
    const Values sizes = reference::causal_taps([&](int tokens) { return magnitudes(before(tokens)); },
                                                magnitudes(weight), shape.dilation);
    for (std::int64_t i = 0; i < shape.channels; ++i) {
      double& exact = out.exact[row * shape.channels + i];
      exact += request.is_invalid ? kNan : reference::norm_gate(sums[i], true);
      out.bound[row * shape.channels + i] = kF32Roundoff * (12 * sizes[i] + std::abs(exact));
    }
  }
  return {out, inputs.history_after()};
}

Case case_of(const Shape& shape) {
  const RecurrentBatch& batch = shape.batch;
  const Dims rows{batch.rows(), shape.channels};
  std::vector<Operand> operands = batch.descriptions(false);
  operands.insert(operands.end(),
                  {input("x", shape.in, rows).with({{3, kNan}, {17, 900.0F}}).by_row().spaced(8),
                   input("weight", shape.in == f16 ? f32 : bf16, {shape.channels, kConvTaps}, bell(0.5F)),
                   state("history", shape.in,
                         conv_history_shape(batch.requests, shape.channels, shape.dilation, batch.max_drafts))
                       .by_row(0, batch.rows_each)
                       .spaced(8),
                   (shape.accumulate ? state("out", shape.out, rows) : output("out", shape.out, rows))
                       .by_row()
                       .spaced(16)});
  return {
      .name = fmt::format("b{}_q{}_c{}_d{}", batch.requests, batch.rows_each, shape.channels, shape.dilation),
      .operands = operands,
      .bind =
          [shape](const Views& v) {
            return CausalConv{v["x"],       v["weight"], v["qo_indptr"], v["positions"],  v["states"],
                              v["history"], v["out"],    shape.dilation, shape.accumulate};
          },
      .reference = [shape](const Views& v) { return expectations(v, shape); },
      .small = shape.channels < 1000};
}

// What a race between a chunk's first and last rows would give.
void refill_rings_before_reading(CausalConv op, Session& session) {
  session.run(op);
  session.run(op);
}

void shorten_the_dilation(CausalConv op, Session& session) {
  --op.dilation;
  session.run(op);
}

void bake_positions(CausalConv op, Session& session) {
  op.positions = session.snapshot(op.positions);
  session.run(op);
}

}  // namespace

Spec causal_conv_spec() {
  const char* chunks = "b7_q19_c136_d3";
  return {CausalConv::kName,
          {case_of({{7, 19, 2}, 136, 3, f32, f32}), case_of({{9, 2, 16}, 24, 1, f16, bf16, true}),
           case_of({{2, 30, 0}, 2056, 1, bf16, f32}),
           // The n-gram embedding of Qwen3.8-Flash-Next.
           case_of({{6, 1, 4}, 10240, 3, f32, f32, true})},
          {{"a ring refilled before it is read", Gate::bits, chunks, refill_rings_before_reading},
           {"taps too close together", Gate::accuracy, chunks, shorten_the_dilation},
           {"positions baked into the graph", Gate::graphs, chunks, bake_positions}}};
}

}  // namespace samebits::contract
