#include <fmt/core.h>

#include <cmath>

#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "ops/attention/exp2/op.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int64_t kFractions = 1 << 23;
constexpr std::int64_t kWidth = 1 << 16;

Call bind(const Views& v) { return HardwareExp2{v["x"], v["out"]}; }

// It has no batch axis: parts of it would only repeat the same inputs.
Case sweep(const char* name, DType out, float (*at)(std::uint32_t)) {
  const Fill fill = [at](const TensorView& x, const Draw& draw) {
    for (std::uint32_t i = 0; i < kFractions; ++i) x.as<float>()[i] = at(i ^ draw.number);
  };
  const Dims shape{kFractions / kWidth, kWidth};
  return {.name = fmt::format("{}_{}", name, to_string(out)),
          .operands = {input("x", f32, shape, fill), output("out", out, shape)},
          .bind = bind};
}

std::vector<Expectation> expectations(const Views& v) {
  Expectation out{"out"};
  for (const double x : values_of(v["x"])) out.exact.push_back(x < -126 ? 0 : std::exp2(x));
  out.bound = relative_bound(out.exact, 0x1p-12);  // The twin's steps, which narrowing hides.
  return {out};
}

Case spread(DType out, float mean, float deviation) {
  const Dims shape{9, 4099};
  return {.name = fmt::format("spread_{}", to_string(out)),
          .operands = {input("x", f32, shape, bell(deviation, mean))
                           .with({{0, kNan},
                                  {1, kInfinity},
                                  {2, -kInfinity},
                                  {3, -126},
                                  {4, -126.01F},
                                  {5, -1e-40F},
                                  {6, -1e30F}})
                           .by_row(),
                       output("out", out, shape).by_row().spaced(3)},
          .bind = bind,
          .reference = expectations,
          .small = true};
}

void read_next_column(HardwareExp2 op, Session& session) {
  op.x = op.x.slice(1, 1, op.x.shape[1] - 1);
  op.out = op.out.slice(1, 0, op.x.shape[1]);
  session.run(op);
}

}  // namespace

Spec hardware_exp2_spec() {
  Spec spec{.op = HardwareExp2::kName,
            .cases = {spread(bf16, -40, 35), spread(f16, -12, 5)},
            .faults = {{"the neighbour's input", Gate::accuracy, "spread_bf16", read_next_column}},
            .products = Products::sixteen_bit,
            .since = 2};
  for (const DType out : {bf16, f16}) {
    spec.cases.push_back(
        sweep("positive", out, [](std::uint32_t i) { return static_cast<float>(i) * 0x1p-23F; }));
    spec.cases.push_back(
        sweep("negative", out, [](std::uint32_t i) { return static_cast<float>(i) * -0x1p-23F; }));
  }
  // Every input from -13 to -26, where f16 rounds at other places.
  spec.cases.push_back(
      sweep("subnormal", f16, [](std::uint32_t i) { return float_from_bits(bits_of(-13.0F) + i); }));
  return spec;
}

}  // namespace samebits::contract
