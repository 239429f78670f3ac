#include "families/gemm/gemm_cases.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/portable.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits::contract {
namespace {

using enum DType;

enum class Kind : std::uint8_t { plain, small, views, unaligned, non_finite, long_sum, sampled, far };

struct Shape {
  std::int64_t m, n, k;
  DType out = f32;
  std::optional<DType> bias;
  Kind kind = Kind::plain;
};

constexpr std::nullopt_t kNoBias = std::nullopt;

// Down the list, weights are constant for two shapes in every four, and 16-bit operands alternate between
// bf16 and f16. The sampled shapes are all bf16.
constexpr Shape kShapes[] = {
    {5, 72, 400, f32, kNoBias, Kind::small},
    {20, 137, 130, f16, f32, Kind::small},
    {150, 264, 384, bf16, bf16, Kind::small},
    // Tile edges.
    {7, 1, 1},
    {63, 127, 127, f32, f16},
    {64, 128, 128, f16},
    {65, 129, 129},
    {128, 256, 512, bf16},
    {129, 264, 1152, f16, f16},
    {256, 192, 256},
    {257, 200, 640, bf16, f32},
    // Ragged sizes.
    {40, 328, 1000},
    {1, 576, 3884},
    {2, 130, 9000, f32, bf16},
    {777, 328, 130, bf16, bf16},
    {16, 200, 3856, f32, f32, Kind::views},
    {132, 1096, 384, bf16, kNoBias, Kind::views},
    {33, 577, 700, f16, bf16, Kind::unaligned},
    {9, 136, 400, f32, f32, Kind::non_finite},
    {2, 8, 16384, f32, kNoBias, Kind::long_sum},
    // Several waves of tiles, and more rows than one band of them.
    {1100, 2104, 256},
    {4500, 136, 128, f16},
    // DeepSeek-V3's layers. Their windows are decode steps. The tuning table covers 16-bit outputs, and f32
    // shows every bit.
    {1, 7168, 2048, bf16},
    {16, 576, 7168},
    {4096, 576, 7168, bf16, kNoBias, Kind::sampled},
    {4096, 2112, 7168, bf16, kNoBias, Kind::sampled},
    {4096, 4096, 7168, bf16, kNoBias, Kind::sampled},
    {4096, 7168, 2048, bf16, kNoBias, Kind::sampled},
    {4096, 7168, 16384, bf16, kNoBias, Kind::sampled},
    {4096, 24576, 1536, bf16, kNoBias, Kind::sampled},
    {260, 4096, 7168, f32, kNoBias, Kind::sampled},
    {1024, 7168, 2048, f32, kNoBias, Kind::sampled},
    {1028, 4104, 7184, f32, bf16, Kind::sampled},
    {520, 520, 256, bf16, kNoBias, Kind::far},
};

std::string name_of(const Shape& shape) {
  constexpr std::array kSuffixes{"", "", "_views", "_unaligned", "_non_finite", "_long_sum", "", "_far"};
  return fmt::format("m{}_n{}_k{}{}", shape.m, shape.n, shape.k, kSuffixes.at(static_cast<int>(shape.kind)));
}

std::vector<Operand> operands_of(const Shape& shape, DType format) {
  const auto& [m, n, k, out_type, bias_type, kind] = shape;
  // A sum of like terms is the first to stall in 16 bits. Otherwise FP8 values spread over their range.
  const bool long_sum = kind == Kind::long_sum;
  const Fill values = long_sum ? bell(0.2F, 1.0F) : bell(format == e4m3 ? 32.0F : 1.0F);
  const Fill scales = long_sum ? bell(0.05F, 1.0F) : bell(0.25F / 32, 1.0F / 32);
  Operand a = input("a", format, {m, k}, values).by_row();
  Operand b = input("b", format, {n, k}, values);
  Operand out = output("out", out_type, {m, n}).by_row();
  Operand a_scale = input("a_scale", f32, {m, fp8_blocks(k)}, scales).by_row();
  Operand b_scale = input("b_scale", f32, {fp8_blocks(n), fp8_blocks(k)}, scales);
  Operand bias = input("bias", bias_type.value_or(f32), {n}, bell(10.0F));

  for (Operand* operand : {&a, &b, &out, &a_scale, &b_scale}) {
    if (kind == Kind::views) *operand = operand->spaced(32, 16);
    if (kind == Kind::unaligned) *operand = operand->spaced(3, 1);
  }
  for (Operand* operand : {&a, &b, &out}) {
    if (kind == Kind::far) *operand = operand->spaced(std::int64_t{1} << 22);
  }
  if (kind == Kind::non_finite) {
    a = a.with({{2 * k + 130, kNan}, {5 * k + 7, kInfinity}});  // In e4m3 an infinity becomes 448.
    b = b.with({{10 * k - 1, kNan}, {130 * k, -kInfinity}});
    a_scale = a_scale.with({{7 * fp8_blocks(k) + 1, kNan}});
    bias = bias.with({{20, kInfinity}});
  }

  std::vector<Operand> operands{a, b, out};
  if (format == e4m3) operands.insert(operands.end(), {a_scale, b_scale});
  if (bias_type) operands.push_back(bias);
  return operands;
}

// The first and last rows, and the last columns of every row.
std::vector<Sample> samples_of(const Case& whole, const Shape& shape) {
  const std::int64_t columns = std::min<std::int64_t>(32, (shape.n - 1) % kFp8Block + 1);
  const std::int64_t first = shape.n - columns;
  return {whole.sample_of({0, 16}),
          whole.sample_of({shape.m - 2, 2}),
          {{"b", 0, first, columns},
           {"b_scale", 0, first / kFp8Block, 1},
           {"bias", 0, first, columns},
           {"out", 1, first, columns}}};
}

Case case_of(const Shape& shape, DType format, bool constant) {
  constexpr std::int64_t kMaxReferenceProducts = 30'000'000;
  Case result{
      .name = name_of(shape), .operands = operands_of(shape, format), .small = shape.kind == Kind::small};
  result.bind = [format, constant](const Views& v) -> Call {
    if (format != e4m3) return DenseGemm{v["a"], v["b"], v["out"], v.find("bias"), constant};
    return Fp8Gemm{v["a"], v["a_scale"], v["b"], v["b_scale"], v["out"], v.find("bias"), constant};
  };
  if (shape.kind == Kind::sampled) result.samples = samples_of(result, shape);
  if (shape.m * shape.n * shape.k <= kMaxReferenceProducts) {
    result.reference = [long_sum = shape.kind == Kind::long_sum](const Views& v) {
      return std::vector{gemm_expectation(v, long_sum)};
    };
  }
  return result;
}

}  // namespace

std::vector<Case> gemm_cases(bool fp8) {
  std::vector<Case> cases;
  for (const Shape& shape : kShapes) {
    const std::size_t index = cases.size();
    const bool is_bf16 = index % 2 == 0 || shape.kind == Kind::sampled;
    cases.push_back(case_of(shape, fp8 ? e4m3 : is_bf16 ? bf16 : f16, index % 4 < 2));
  }
  return cases;
}

}  // namespace samebits::contract
