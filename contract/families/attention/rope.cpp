#include "families/attention/rope.hpp"

#include <fmt/core.h>

#include "families/families.hpp"
#include "reference/rope.hpp"

namespace samebits::contract {

using enum DType;

Operand rope_positions(std::int64_t tokens, const RopeConfig& config) {
  const Fill fill = integers([limit = config.positions](std::int64_t token, const Draw& draw) {
    return token == 2   ? -1
           : token == 3 ? limit
                        : static_cast<std::int64_t>(random_bits(draw.seed, token) % limit);
  });
  return input("positions", i32, {tokens}, fill).by_row();
}

Operand rope_table(const RopeConfig& config) {
  const Fill fill = [config](const TensorView& view, const Draw&) { copy(make_rope_table(config), view); };
  return input("table", f32, {config.positions, config.rotary_size}, fill);
}

// The table's frequencies and angles are rounded to f32, so the error grows with the angle.
Expectation rotated(const Expectation& x, const Dims& shape, const TensorView& positions,
                    const RopeConfig& config) {
  const std::int64_t half = config.rotary_size / 2;
  const auto* position_of = positions.as<const std::int32_t>();
  const auto error = [&](std::int64_t i) { return x.bound.empty() ? 0 : x.bound[i]; };
  Expectation result{x.operand,
                     reference::rope(x.exact, {position_of, position_of + shape[0]}, shape[2], config)};
  result.bound.resize(x.exact.size());
  for (std::int64_t i = 0; i < std::ssize(x.exact); ++i) {
    const std::int32_t position = position_of[i / (shape[1] * shape[2])];
    const std::int64_t column = i % shape[2];
    if (position < 0 || column >= 2 * half) {
      result.exact[i] = x.exact[i];
      result.bound[i] = error(i);
    } else if (position >= config.positions) {
      result.exact[i] = kNan;
    } else {
      const std::int64_t partner = column < half ? i + half : i - half;
      const double errors = error(i) + error(partner);
      const double pair = std::abs(x.exact[i]) + std::abs(x.exact[partner]) + errors;
      const double angle = position * reference::rope_frequency(config, column % half);
      result.bound[i] = errors + pair * (angle * (std::log(config.theta) + 4) + 3) * kF32Roundoff;
    }
  }
  return result;
}

namespace {

Expectation expectation(const Views& views, const std::string& name, const RopeConfig& config) {
  return rotated({name + "_out", values_of(views[name])}, views[name].shape, views["positions"], config);
}

Case case_of(const Dims& q, std::int64_t k_heads, DType dtype, DType out, const RopeConfig& config) {
  const Dims k{q[0], k_heads, q[2]};
  return {.name = fmt::format("m{}_h{}_d{}_r{}", q[0], q[1], q[2], config.rotary_size),
          .operands = {input("q", dtype, q).with({{1, -kNan}}).by_row().spaced(8),
                       input("k", dtype, k).by_row(), rope_positions(q[0], config), rope_table(config),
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
