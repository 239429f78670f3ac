#include "families/gemm/exl3_cases.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "harness/accuracy.hpp"
#include "ops/gemm/exl3/fused.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/swiglu.hpp"
#include "ops/gemm/exl3/trellis.hpp"
#include "reference/activation.hpp"
#include "reference/exl3.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using enum Exl3Codebook;
using exl3::kHadamardSize;
using exl3::kTileSize;

constexpr std::array kCodebooks{three_inst, mcg, mul1};
constexpr std::nullopt_t kNoBias = std::nullopt;

struct Format {
  Exl3Codebook codebook;
  double bits;

  [[nodiscard]] std::int64_t record() const { return std::lround(16 * bits); }
  [[nodiscard]] std::string name() const { return fmt::format("{}_b{:g}", name_of(codebook), bits); }
};

// Every width with every codebook that has it.
std::vector<Format> all_formats() {
  std::vector<Format> formats;
  for (int half_bits = 2; half_bits <= 16; ++half_bits) {
    for (const Exl3Codebook codebook : kCodebooks) {
      const Format format{codebook, half_bits / 2.0};
      if (exl3::is_valid_record(format.record(), codebook)) formats.push_back(format);
    }
  }
  return formats;
}

enum class Kind : std::uint8_t { plain, small, views, unaligned, non_finite, tiny, long_sum, sampled };

// `n` and `k` are the widths of out and x, which may lack their padding.
struct Shape {
  Format format;
  std::int64_t m, n, k;
  DType x = f16;
  DType out = f32;
  std::optional<DType> bias;
  Kind kind = Kind::plain;

  // The scales are drawn to suit it.
  [[nodiscard]] int input_exponent() const { return kind == Kind::tiny ? 13 : 3; }
};

constexpr Shape kShapes[] = {
    {{mul1, 4}, 5, 128, 384, f16, f32, kNoBias, Kind::small},
    {{mcg, 3}, 20, 200, 700, bf16, f16, f32, Kind::small},
    {{mul1, 2.5}, 70, 256, 256, f32, bf16, bf16, Kind::small},
    // Fewer segments, and short or uneven last ones.
    {{mcg, 4}, 1, 128, 128},
    {{mul1, 6}, 8, 384, 128, bf16, bf16},
    {{three_inst, 4}, 9, 256, 384, f32, f32, f16},
    {{mul1, 3}, 17, 640, 640, f16, f16, f16},
    {{mcg, 6}, 64, 256, 896, bf16, f32, bf16},
    {{mul1, 4}, 2, 128, 3200, f32, f16},
    // Tile edges, and more columns than one round of warps on few SMs.
    {{mul1, 4}, 65, 512, 384},
    {{mcg, 4}, 129, 384, 640, bf16, bf16, f32},
    {{mul1, 3}, 257, 640, 256, f16, f16},
    {{mul1, 4}, 3, 4224, 256},
    // Over 16 warps in a block, for the groups of widths that the benchmark's layers leave out.
    {{mcg, 5}, 35, 3200, 256},
    {{mul1, 6}, 35, 3200, 256},
    {{mul1, 7}, 35, 3200, 256},
    // More rows than the workspace holds, for every variant that has one.
    {{mul1, 4}, 61, 128, 128},
    {{three_inst, 2}, 300, 128, 256, f16, f32, f32},
    // Padding and views. The trellis of the last four is a range of another's columns.
    {{mul1, 5}, 7, 1, 1},
    {{mcg, 2}, 33, 129, 257, f32, f32, f32},
    {{mul1, 4}, 34, 248, 504, f16, f16, f16, Kind::views},
    {{mul1, 3.5}, 12, 256, 512, f32, f32, kNoBias, Kind::views},
    {{mcg, 3}, 19, 256, 384, f16, bf16, bf16, Kind::unaligned},
    {{mul1, 8}, 37, 131, 333, f32, f32, f16, Kind::unaligned},
    {{mul1, 4}, 19, 200, 500, f16, f32, f32, Kind::non_finite},
    {{mcg, 4}, 24, 128, 512, bf16, f32, kNoBias, Kind::tiny},
    {{three_inst, 1}, 2, 128, 16384, f32, f32, kNoBias, Kind::long_sum},
};

std::vector<Shape> all_shapes() {
  std::vector<Shape> shapes(std::begin(kShapes), std::end(kShapes));
  for (const Format& format : all_formats()) shapes.push_back({format, 35, 128, 1152});
  // One, two and three k-blocks for each warp.
  for (const Exl3Codebook codebook : kCodebooks) {
    for (const std::int64_t k : {256, 512, 768}) shapes.push_back({{codebook, 4}, 11, 256, k});
  }
  // The benchmark's layers. f32 shows every bit.
  for (const auto& [n, k] : {std::pair{4096, 4096}, {14336, 4096}, {4096, 14336}}) {
    for (const std::int64_t m : {1, 16, 64, 256, 2048}) {
      const std::size_t turn = shapes.size();
      const Format format{turn % 2 == 0 ? mul1 : mcg, turn % 4 < 2 ? 4.0 : 3.0};
      shapes.push_back({format, m, n, k, f16, turn % 3 == 0 ? f16 : f32, kNoBias, Kind::sampled});
    }
  }
  // A segment of 8 rows fits in Hopper's shared memory, and not in that of other GPUs.
  shapes.push_back({{mcg, 2}, 3, 128, 25600});
  return shapes;
}

Operand trellis_of(const Format& format, std::int64_t n, std::int64_t k, bool sliced) {
  const Operand whole = input("trellis", i16, {k / kTileSize, n / kTileSize, format.record()}, fill_trellis);
  const std::int64_t block = kHadamardSize / kTileSize * format.record();
  return sliced ? whole.spaced(3 * block, block) : whole;
}

// One value in each block transforms to 128 equal ones.
void fill_spikes(const TensorView& view, const Draw& draw) {
  fill_random(view, draw.seed, 0.2F, 1.0F);
  for (std::int64_t i = 0; i < view.elements(); ++i) {
    if (i % kHadamardSize != 0) set_value(view, i, 0);
  }
}

std::vector<Operand> operands_of(const Shape& shape) {
  const auto& [format, m, n, k, x_type, out_type, bias_type, kind] = shape;
  const std::int64_t columns = round_up(n, kHadamardSize);
  const std::int64_t depth = round_up(k, kHadamardSize);
  const float scale = std::ldexp(0.25F, -shape.input_exponent());
  Operand x = input("x", x_type, {m, k}).by_row();
  Operand out = output("out", out_type, {m, n}).by_row();
  Operand trellis = trellis_of(format, columns, depth, kind == Kind::views || kind == Kind::unaligned);
  Operand suh = input("suh", f16, {depth}, bell(scale));
  Operand bias = input("bias", bias_type.value_or(f32), {columns});

  for (Operand* operand : {&x, &out}) {
    if (kind == Kind::views) *operand = operand->spaced(32, 16);
    if (kind == Kind::unaligned) *operand = operand->spaced(3, 1);
  }
  if (kind == Kind::unaligned) bias = bias.spaced(0, 1);
  if (kind == Kind::non_finite) {
    x = x.with({{2 * k + 130, kNan}, {9 * k, kInfinity}, {m * k - 1, kNan}});
    bias = bias.with({{20, kInfinity}});
  }
  if (kind == Kind::long_sum) {  // Like terms, the first to stall in 16 bits: 3inst's state 0 is 0.77.
    x.fill = fill_spikes;
    suh.fill = bell(scale / 8, 3 * scale);
    trellis.fill = [](const TensorView& view, const Draw&) { fill_bytes(view, 0); };
  }

  std::vector<Operand> operands{x, trellis, suh, input("svh", f16, {columns}), out};
  if (bias_type) operands.push_back(bias);
  return operands;
}

// Up to 24 rows by 128 columns, at two corners and in the middle.
std::vector<Sample> samples_of(const Case& whole, const Shape& shape) {
  const std::int64_t rows = std::min<std::int64_t>(shape.m, 24);
  std::vector<Sample> samples;
  for (const std::int64_t halves : {0, 1, 2}) {
    const std::int64_t first = (shape.n / kHadamardSize - 1) * halves / 2 * kHadamardSize;
    Sample& sample = samples.emplace_back(whole.sample_of({(shape.m - rows) * halves / 2, rows}));
    sample.push_back({"trellis", 1, first / kTileSize, kHadamardSize / kTileSize});
    sample.push_back({"svh", 0, first, kHadamardSize});
    sample.push_back({"out", 1, first, kHadamardSize});
  }
  return samples;
}

Exl3Linear linear_of(const Shape& shape, const Views& v, const std::string& suffix) {
  return {v["x"],
          v["trellis" + suffix],
          v["suh" + suffix],
          v["svh" + suffix],
          shape.format.codebook,
          shape.input_exponent(),
          v["out" + suffix],
          v.find("bias" + suffix)};
}

Case linear_case(const Shape& shape) {
  constexpr std::array kSuffixes{"", "", "_views", "_unaligned", "_non_finite", "_tiny", "_long_sum", ""};
  const auto bind = [shape](const Views& v) { return linear_of(shape, v, ""); };
  Case result{.name = fmt::format("{}_m{}_n{}_k{}{}", shape.format.name(), shape.m, shape.n, shape.k,
                                  kSuffixes.at(static_cast<int>(shape.kind))),
              .operands = operands_of(shape),
              .bind = bind,
              .small = shape.kind == Kind::small};
  if (shape.kind == Kind::sampled) {
    result.samples = samples_of(result, shape);
  } else {
    result.reference = [bind, long_sum = shape.kind == Kind::long_sum](const Views& v) {
      return std::vector{exl3_expectation(bind(v), long_sum)};
    };
  }
  return result;
}

// The layers read one x. Their other operands' names end in their index.
Case linears_case(std::int64_t m, std::int64_t k,
                  const std::vector<std::pair<Format, std::int64_t>>& layers) {
  Case result{.name = fmt::format("m{}_k{}", m, k), .small = m * k < 4096};
  std::vector<Shape> shapes;
  for (const auto& [format, n] : layers) {
    const std::size_t index = shapes.size();
    shapes.push_back({format, m, n, k, bf16, index == 2 ? bf16 : f32,
                      index == 1 ? std::optional(f32) : kNoBias, index == 1 ? Kind::tiny : Kind::plain});
    result.name += fmt::format("_{}_n{}", format.name(), n);
    for (Operand operand : operands_of(shapes.back())) {
      if (operand.name != "x") operand.name += std::to_string(index);
      if (operand.name != "x" || index == 0) result.operands.push_back(operand);
    }
  }
  const auto bind = [shapes](const Views& v) {
    Exl3Linears op;
    for (const Shape& shape : shapes)
      op.layers.push_back(linear_of(shape, v, std::to_string(op.layers.size())));
    return op;
  };
  result.bind = bind;
  result.reference = [bind](const Views& v) {
    std::vector<Expectation> expected;
    for (const Exl3Linear& layer : bind(v).layers) {
      expected.push_back(exl3_expectation(layer, false));
      expected.back().operand += std::to_string(expected.size() - 1);
    }
    return expected;
  };
  return result;
}

// The layers are held to float64 as Exl3Linears. Here the activation is, on the twins' results.
Case swiglu_case(const Shape& gate, const Format& up_format, const Activation& activation) {
  Shape up = gate;
  up.format = up_format;
  Case result{.name = fmt::format("m{}_n{}_k{}", gate.m, gate.n, gate.k),
              .operands = operands_of(gate),
              .small = gate.m < 8};
  for (Operand operand : operands_of(up)) {
    if (operand.name == "x" || operand.name == "out") continue;
    operand.name += "_up";
    result.operands.push_back(operand);
  }
  const auto bind = [=](Views v) {
    v.entries.emplace_back("out_up", v["out"]);
    return Exl3SwiGlu{linear_of(gate, v, ""), linear_of(up, v, "_up"), activation};
  };
  result.bind = bind;
  result.reference = [=](const Views& v) {
    const auto values_from = [](Exl3Linear layer) {
      const Tensor out(layer.out.dtype, layer.out.shape);
      layer.out = out;
      run(layer);
      return values_of(out);
    };
    const std::vector<double> gates = values_from(bind(v).gate);
    const std::vector<double> ups = values_from(bind(v).up);
    Expectation expected{"out"};
    for (std::size_t i = 0; i < gates.size(); ++i) {
      expected.exact.push_back(reference::activate(activation, gates[i], ups[i]));
      expected.bound.push_back(reference::activation_bound(activation, gates[i], ups[i]));
    }
    return std::vector{expected};
  };
  return result;
}

// The activation is held to float64 as SwiGlu. Here the layer is, on that twin's result.
Case fused_case(const Shape& shape, std::optional<Activation> activation, bool adds) {
  Case result = linear_case(shape);
  if (activation) result.operands.emplace_back(result.operands.front()).name = "up";
  if (adds) std::ranges::find(result.operands, "out", &Operand::name)->fill = bell(10.0F);
  const auto bind = [=](const Views& v) {
    return FusedExl3Linear{linear_of(shape, v, ""), v.find("up"), activation.value_or(Activation{}), adds};
  };
  result.bind = bind;
  result.reference = [bind](const Views& v) {
    FusedExl3Linear op = bind(v);
    const Tensor input = Tensor::copy_of(op.linear.x, Device::cpu());
    if (op.up) run(SwiGlu{.gate = op.linear.x, .up = *op.up, .out = input, .activation = op.activation});
    op.linear.x = input;
    const Expectation product = exl3_expectation(op.linear, false);
    return std::vector{op.adds ? added_to(values_of(op.linear.out), product) : product};
  };
  return result;
}

Case decode_case(const Format& format, std::int64_t n, std::int64_t k, bool views) {
  return {
      .name = fmt::format("{}_n{}_k{}{}", format.name(), n, k, views ? "_views" : ""),
      .operands = {trellis_of(format, n, k, views),
                   output("out", f16, {k, n}).spaced(views ? 3 : 0, views ? 1 : 0)},
      .bind =
          [format](const Views& v) {
            return Exl3Decode{v["trellis"], format.codebook, v["out"]};
          },
      .reference =
          [format](const Views& v) {
            return std::vector<Expectation>{{"out", reference::exl3_decode(v["trellis"], format.codebook)}};
          },
      .small = views};
}

}  // namespace

void fill_trellis(const TensorView& view, const Draw& draw) {
  for (std::int64_t i = 0, words = view.elements() / 4; i < words; ++i)
    view.as<std::uint64_t>()[i] = random_bits(draw.seed, i);
}

std::vector<Case> exl3_decode_cases() {
  std::vector<Case> cases{decode_case({mcg, 3}, 384, 256, true), decode_case({mul1, 2.5}, 256, 384, true)};
  for (const Format& format : all_formats()) cases.push_back(decode_case(format, 256, 128, false));
  return cases;
}

std::vector<Case> exl3_linear_cases() {
  std::vector<Case> cases;
  for (const Shape& shape : all_shapes()) cases.push_back(linear_case(shape));
  return cases;
}

std::vector<Case> fused_exl3_linear_cases() {
  constexpr Activation kSwiGlu{};
  return {fused_case({{mul1, 4}, 5, 128, 384, bf16, f32, kNoBias, Kind::small}, kSwiGlu, true),
          fused_case({{mcg, 3}, 35, 131, 333, f16, f32, f16, Kind::unaligned},
                     {{Activation::Kind::clamped_swiglu}}, true),
          fused_case({{mul1, 4}, 19, 200, 504, bf16, bf16, f32, Kind::non_finite},
                     {{Activation::Kind::gelu_tanh}}, false),
          fused_case({{mul1, 3}, 300, 248, 512, f32, f32, kNoBias, Kind::views}, std::nullopt, true),
          fused_case({{mcg, 4}, 301, 128, 256, f16, f32}, kSwiGlu, true)};
}

std::vector<Case> exl3_swiglu_cases() {
  return {swiglu_case({{mul1, 4}, 3, 640, 384, bf16, bf16}, {mcg, 3}, {}),
          swiglu_case({{mcg, 5}, 35, 100, 200, f16, f16, f32, Kind::unaligned}, {mul1, 4},
                      {Activation::Kind::gelu_tanh}),
          swiglu_case({{mul1, 4}, 130, 256, 256, bf16, bf16, bf16, Kind::non_finite}, {mul1, 4},
                      {Activation::Kind::clamped_swiglu})};
}

std::vector<Case> exl3_linears_cases() {
  std::vector cases{linears_case(5, 384, {{{mul1, 4}, 384}, {{mcg, 3}, 128}, {{mul1, 4}, 100}}),
                    linears_case(35, 256, {{{mul1, 4}, 128}, {{mul1, 4}, 1152}}),
                    // Widths that need kernels of their own, and more rows than warps take.
                    linears_case(130, 200, {{{mcg, 5}, 256}, {{mul1, 6}, 128}, {{mul1, 2}, 256}}),
                    linears_case(9, 128, {{{mul1, 7}, 128}, {{mcg, 8}, 128}})};
  // Over 16 warps in a block.
  for (const double bits : {5, 6, 7})
    cases.push_back(linears_case(35, 256, {{{mul1, bits}, 3200}, {{mcg, bits}, 128}}));
  return cases;
}

}  // namespace samebits::contract
