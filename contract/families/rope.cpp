#include "reference/rope.hpp"

#include <fmt/core.h>

#include "families/families.hpp"

namespace samebits::contract {
namespace {

using enum DType;

// The table's frequencies and angles are rounded to f32, so the error grows with the angle.
Expectation expectation(const Views& views, const std::string& name, const RopeConfig& config) {
  const std::vector<double> x = values_of(views[name]);
  const std::int64_t head_size = views[name].shape[2];
  const std::int64_t half = config.rotary_size / 2;
  const auto* positions = views["positions"].as<const std::int32_t>();
  Expectation result{name + "_out",
                     reference::rope(x, {positions, positions + views[name].shape[0]}, head_size, config)};
  result.bound.resize(x.size());
  for (std::int64_t i = 0; i < std::ssize(x); ++i) {
    const std::int32_t position = positions[i / views[name].strides[0]];
    const std::int64_t column = i % head_size;
    if (position < 0 || column >= 2 * half) {
      result.exact[i] = x[i];
    } else if (position >= config.positions) {
      result.exact[i] = kNan;
    } else {
      const double pair = std::abs(x[i]) + std::abs(x[column < half ? i + half : i - half]);
      const double angle = position * reference::rope_frequency(config, column % half);
      result.bound[i] = pair * (angle * (std::log(config.theta) + 4) + 3) * kF32Roundoff;
    }
  }
  return result;
}

Case case_of(const Dims& q, std::int64_t k_heads, DType dtype, DType out, const RopeConfig& config) {
  const Dims k{q[0], k_heads, q[2]};
  // Token 2 is padding, and token 3 lies past the table.
  const Fill positions = integers([limit = config.positions](std::int64_t token, const Draw& draw) {
    return token == 2   ? -1
           : token == 3 ? limit
                        : static_cast<std::int64_t>(random_bits(draw.seed, token) % limit);
  });
  const Fill table = [config](const TensorView& view, const Draw&) { copy(make_rope_table(config), view); };
  return {.name = fmt::format("m{}_h{}_d{}_r{}", q[0], q[1], q[2], config.rotary_size),
          .operands = {input("q", dtype, q).with({{1, -kNan}}).by_row().spaced(8),
                       input("k", dtype, k).by_row(), input("positions", i32, {q[0]}, positions).by_row(),
                       input("table", f32, {config.positions, config.rotary_size}, table),
                       output("q_out", out, q).by_row(), output("k_out", out, k).by_row().spaced(8)},
          .bind =
              [](const Views& v) {
                return Rope{v["q"], v["k"], v["positions"], v["table"], v["q_out"], v["k_out"]};
              },
          .reference =
              [config](const Views& v) {
                return std::vector{expectation(v, "q", config), expectation(v, "k", config)};
              },
          .small = q[0] < 10};
}

void shift_positions(Rope op, Session& session) {
  op.table = op.table.slice(0, 1, op.table.shape[0] - 1);
  session.run(op);
}

void bake_positions(Rope op, Session& session) {
  op.positions = session.snapshot(op.positions);
  session.run(op);
}

}  // namespace

Spec rope_spec() {
  return {
      Rope::kName,
      {case_of({7, 9, 64}, 3, bf16, f32, {100, 64, 1e5}), case_of({7, 3, 37}, 1, f16, f16, {100, 22}),
       case_of({5, 2, 1024}, 2, f32, f32, {50, 512}), case_of({70, 32, 128}, 8, bf16, bf16, {8192, 128, 1e6}),
       case_of({33, 16, 256}, 2, f16, f32, {4096, 64, 1e7})},
      {{"positions off by one", Gate::accuracy, "m7_h9_d64_r64", shift_positions},
       {"positions baked into the graph", Gate::graphs, "m7_h9_d64_r64", bake_positions}}};
}

}  // namespace samebits::contract
