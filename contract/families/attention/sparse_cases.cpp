#include "families/attention/sparse_cases.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "harness/accuracy.hpp"
#include "reference/attention.hpp"
#include "samebits/sparse_attention.hpp"

namespace samebits::contract {
namespace {

using enum DType;

enum class Layout : std::uint8_t { separate, by_page, by_token };
enum class Kind : std::uint8_t { plain, small, non_finite, long_sum, far, without_reference };

struct Shape {
  std::string name;
  DType dtype;
  std::int64_t rows, heads, kv_heads, head_size, width;
  Kind kind = Kind::plain;
  Layout layout = Layout::separate;
  std::optional<DType> gate;
  bool narrow = false;  // Write the dtype of q instead of f32.
  bool has_counts = true;
  std::int64_t page_size = 48;
  std::int64_t pages = 5;

  [[nodiscard]] std::string label() const {
    return fmt::format("{}_h{}_kv{}_d{}_w{}_{}", name, heads, kv_heads, head_size, width, to_string(dtype));
  }
  [[nodiscard]] Dims queries() const { return {rows, heads, head_size}; }
  [[nodiscard]] std::int64_t slots() const { return pages * page_size; }
};

bool is_unused(std::int64_t slot) { return slot % 7 == 0; }

// [pages, page_size, kv_heads, head_size], of K (0) or V (1) in `storage`.
TensorView cache_in(const Shape& shape, TensorView storage, int which) {
  const int axis = shape.layout == Layout::by_page ? 1 : 3;
  TensorView cache = storage.slice(axis, which, 1);
  cache.shape = {shape.pages, shape.page_size, shape.kv_heads, shape.head_size};
  cache.strides = {storage.strides[0], storage.strides[axis == 1 ? 2 : 1], storage.strides[axis == 1 ? 3 : 2],
                   1};
  return cache;
}

TensorView cache_of(const Shape& shape, const Views& v, int which) {
  if (shape.layout == Layout::separate) return v[which == 0 ? "k_cache" : "v_cache"];
  return cache_in(shape, v["cache"], which);
}

TensorView token_at(const TensorView& cache, std::int64_t slot) {
  return cache.slice(0, slot / cache.shape[1], 1).slice(1, slot % cache.shape[1], 1);
}

// Unused slots hold NaN.
void fill_cache(const Shape& shape, const TensorView& cache, int which, const Draw& draw) {
  const Tensor values(shape.dtype, {shape.slots(), 1, shape.kv_heads, shape.head_size});
  fill_random(values, draw.seed + which, 1.0F, shape.kind == Kind::long_sum && which == 1 ? 2 : 0);
  if (shape.kind == Kind::non_finite)
    set_value(values, (1 + which) * values.view().strides[0] + 3, which == 0 ? kNan : kInfinity);
  for (std::int64_t slot = 0; slot < shape.slots(); ++slot) {
    const TensorView token = values.view().slice(0, slot, 1);
    if (is_unused(slot)) fill_bytes(token, kPoison);
    copy(token, token_at(cache, slot));
  }
}

// Every eighth row has no holes, or only holes, or holes for whole tiles and segments; the others have a few.
// Slots 1 and 2 hold a non_finite case's NaN key and infinite value, which one row each lists.
std::int32_t listed_slot(const Shape& shape, std::int64_t index, const Draw& draw) {
  const std::uint64_t bits = random_bits(draw.seed, index);
  const std::int64_t row = index / shape.width;
  const std::int64_t place = index % shape.width;
  const std::int64_t kind = (row + draw.number) % 8;
  if (shape.kind == Kind::non_finite && place == 5 && (row == 1 || row == 2))
    return static_cast<std::int32_t>(row);
  if (kind == 3 || (kind == 4 && place / 64 % 5 < 3)) return -1;
  if (kind != 0 && bits % 8 == 0) return static_cast<std::int32_t>(bits % 16 == 0 ? -5 : shape.slots());
  const std::int64_t slot = 3 + static_cast<std::int64_t>((bits >> 8) % (shape.slots() - 4));
  return static_cast<std::int32_t>(is_unused(slot) ? slot + 1 : slot);
}

std::vector<Operand> operands_of(const Shape& shape) {
  std::vector<Operand> operands{
      input("q", shape.dtype, shape.queries(), bell(shape.kind == Kind::long_sum ? 0.0F : 3.0F))
          .by_row()
          .spaced(128),
      input("slots", i32, {shape.rows, shape.width}, integers(std::bind_front(listed_slot, shape)))
          .by_row()
          .spaced(1, 1)};
  if (shape.has_counts) {
    const auto count = [width = shape.width](std::int64_t row, const Draw& draw) {
      const auto turns =
          std::to_array<std::int64_t>({width, width + 9, width - 1, 1, width, 0, 129, -3, 64, 128, 65});
      return static_cast<std::int32_t>(turns.at((row + 3 * std::int64_t{draw.number}) % turns.size()));
    };
    operands.push_back(input("counts", i32, {shape.rows}, integers(count)).by_row());
  }
  if (shape.layout == Layout::separate) {
    for (const int which : {0, 1}) {
      operands.push_back(
          input(which == 0 ? "k_cache" : "v_cache", shape.dtype,
                {shape.pages, shape.page_size, shape.kv_heads, shape.head_size},
                [=](const TensorView& cache, const Draw& draw) { fill_cache(shape, cache, which, draw); })
              .spaced(std::int64_t{64} * which));
    }
    return operands;
  }
  const Dims storage = shape.layout == Layout::by_page
                           ? Dims{shape.pages, 2, shape.page_size, shape.kv_heads, shape.head_size}
                           : Dims{shape.pages, shape.page_size, shape.kv_heads, 2, shape.head_size};
  const auto fill = [shape](const TensorView& both, const Draw& draw) {
    for (const int which : {0, 1}) fill_cache(shape, cache_in(shape, both, which), which, draw);
  };
  operands.push_back(
      input("cache", shape.dtype, storage, fill).spaced(shape.kind == Kind::far ? 1 << 29 : 0));
  return operands;
}

ListedQueries bind_queries(const Shape& shape, const Views& v) {
  return {v["q"], cache_of(shape, v, 0), cache_of(shape, v, 1), v["slots"], v.find("counts")};
}

// The listed tokens of a row, [tokens, kv_heads, head_size].
std::vector<double> gather(const Shape& shape, const Views& v, int which, std::int64_t row) {
  const std::int64_t count = shape.has_counts ? v["counts"].as<std::int32_t>()[row] : shape.width;
  std::vector<double> tokens;
  for (std::int64_t place = 0; place < std::min(count, shape.width); ++place) {
    const std::int64_t slot = v["slots"].as<std::int32_t>()[row * shape.width + place];
    if (slot < 0 || slot >= shape.slots()) continue;
    const std::vector<double> token = values_of(token_at(cache_of(shape, v, which), slot));
    tokens.insert(tokens.end(), token.begin(), token.end());
  }
  return tokens;
}

constexpr double kGateError = 6 * kF32Roundoff;

double gate_factor(const std::vector<double>& gates, std::size_t index) {
  return gates.empty() ? 1 : 1 / (1 + std::exp(-gates[index]));
}

// The bound is that of docs/orders/attention.md. The long sum has equal weights, and so is a plain mean.
std::vector<Expectation> expected_output(const Shape& shape, const Views& views) {
  const double weight_error = (shape.dtype == bf16 ? 0x1p-8 : 0x1p-11) + 2e-4 + kGateError;
  const std::vector<double> gates = shape.gate ? values_of(views["gate"]) : std::vector<double>();
  Expectation out{"out"};
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    const std::vector<double> q = values_of(views["q"].slice(0, row, 1));
    const std::vector<double> k = gather(shape, views, 0, row);
    const std::vector<double> v = gather(shape, views, 1, row);
    const std::size_t length = k.size() / (shape.kv_heads * shape.head_size);
    const auto attend = [&](const std::vector<double>& values) {
      if (length == 0) return std::vector<double>(q.size());
      return reference::attention(q, k, values, length, shape.kv_heads, shape.head_size,
                                  1 / std::sqrt(static_cast<double>(shape.head_size)));
    };
    const std::vector<double> mean = attend(v);
    const std::vector<double> mean_magnitude = attend(relative_bound(v, 1));
    for (std::size_t i = 0; i < mean.size(); ++i) {
      const double factor = gate_factor(gates, out.exact.size());
      out.exact.push_back(std::isfinite(mean[i]) ? mean[i] * factor : kNan);
      out.bound.push_back((weight_error * (mean_magnitude[i] + std::abs(mean[i])) + 1e-7) * factor);
      if (shape.kind != Kind::long_sum) continue;
      double sum = 0;
      for (std::size_t token = 0; token < length; ++token)
        sum = add_in_16_bits(sum, v[token * shape.head_size + i % shape.head_size]);
      out.in_16_bits.push_back(sum / static_cast<double>(length));
    }
  }
  return {out};
}

Case attention_case(const Shape& shape) {
  Case result{.name = shape.label(),
              .operands = operands_of(shape),
              .bind =
                  [shape](const Views& v) {
                    return SparseAttention{bind_queries(shape, v), v["out"], v.find("gate")};
                  },
              .small = shape.kind == Kind::small};
  result.operands.push_back(
      output("out", shape.narrow ? shape.dtype : f32, shape.queries()).by_row().spaced(8));
  if (shape.gate)
    result.operands.push_back(input("gate", *shape.gate, shape.queries(), bell(2)).by_row().spaced(16));
  if (shape.kind != Kind::without_reference) result.reference = std::bind_front(expected_output, shape);
  return result;
}

// Sums are relative to a level that the order chooses, so float64 meets them only through the merge, in
// sparse_attention.
Case partials_case(const Shape& shape, std::int64_t first, std::int64_t segments) {
  Case result{.name = fmt::format("{}_s{}+{}", shape.label(), first, segments),
              .operands = operands_of(shape),
              .bind =
                  [=](const Views& v) {
                    return SparsePartials{bind_queries(shape, v), {v["weights"], v["values"]}, first};
                  },
              .small = shape.kind == Kind::small};
  result.operands.push_back(
      output("weights", f32, {shape.rows, shape.heads, segments, 2}).by_row().spaced(2, 2));
  result.operands.push_back(
      output("values", f32, {shape.rows, shape.heads, segments, shape.head_size}).by_row().spaced(4));
  return result;
}

// Levels within 30 of each other, with empty segments among them. Every fifth query has no keys.
void fill_weights(const TensorView& view, const Draw& draw) {
  for (std::int64_t i = 0; i < view.elements() / 2; ++i) {
    const std::uint64_t bits = random_bits(draw.seed, i);
    const bool is_empty = bits % 4 == 0 || i / view.shape[2] % 5 == 4;
    view.as<float>()[2 * i] = is_empty ? -kInfinity : static_cast<float>(bits / 4 % 30) - 20;
    view.as<float>()[2 * i + 1] = is_empty ? 0 : static_cast<float>(bits / 128 % 1000 + 1) / 64;
  }
}

std::vector<Expectation> expected_merge(const Views& v) {
  const std::vector<double> weights = values_of(v["weights"]);
  const std::vector<double> values = values_of(v["values"]);
  const std::vector<double> gates = v.find("gate") ? values_of(v["gate"]) : std::vector<double>();
  const std::int64_t segments = v["values"].shape[2];
  const std::int64_t size = v["values"].shape[3];
  Expectation out{"out"};
  for (std::int64_t i = 0; i < v["out"].elements(); ++i) {
    double weight = 0;
    double sum = 0;
    double magnitude = 0;
    for (std::int64_t part = i / size * segments; part < (i / size + 1) * segments; ++part) {
      const double unit = std::exp2(weights[2 * part]);
      weight += unit * weights[2 * part + 1];
      sum += unit * values[part * size + i % size];
      magnitude += unit * std::abs(values[part * size + i % size]);
    }
    const double factor = weight > 0 ? gate_factor(gates, i) / weight : 0;
    out.exact.push_back(sum * factor);
    out.bound.push_back((static_cast<double>(2 * segments + 2) * kF32Roundoff + kGateError) * magnitude *
                        factor);
  }
  return {out};
}

Case merge_case(std::int64_t rows, std::int64_t heads, std::int64_t segments, std::int64_t size, DType out,
                std::optional<DType> gate) {
  Case result{.name = fmt::format("m{}_h{}_s{}_d{}", rows, heads, segments, size),
              .operands = {input("weights", f32, {rows, heads, segments, 2}, fill_weights).by_row().spaced(2),
                           input("values", f32, {rows, heads, segments, size}).by_row().spaced(4),
                           output("out", out, {rows, heads, size}).by_row().spaced(8)},
              .bind =
                  [](const Views& v) {
                    return MergePartials{{v["weights"], v["values"]}, v["out"], v.find("gate")};
                  },
              .reference = expected_merge,
              .small = true};
  if (gate) result.operands.push_back(input("gate", *gate, {rows, heads, size}, bell(2)).by_row());
  return result;
}

}  // namespace

std::vector<Case> sparse_attention_cases() {
  using enum Layout;
  const std::vector<Shape> shapes{
      {"edges", bf16, 19, 3, 1, 256, 300, Kind::small, by_token, bf16},
      {"edges", f16, 12, 6, 2, 64, 451, Kind::small, by_page, f32, true},
      {"mixed", bf16, 12, 20, 1, 64, 131, Kind::plain, separate, std::nullopt, true},
      {"mixed", f16, 9, 2, 2, 128, 1300, Kind::plain, by_token, f16, false, false, 400, 2},
      {"mixed", bf16, 9, 4, 1, 128, 1, Kind::plain, by_page},
      {"mixed", f16, 9, 2, 1, 256, 515},
      {"apart", bf16, 9, 3, 1, 256, 200, Kind::small, separate, bf16},
      {"apart", bf16, 6, 4, 2, 128, 200, Kind::non_finite},
      {"apart", f16, 9, 2, 1, 128, 70},
      {"non_finite", bf16, 6, 4, 2, 64, 200, Kind::non_finite},
      {"long_sum", f16, 1, 2, 1, 64, 17500, Kind::long_sum},
      {"far", bf16, 3, 2, 1, 256, 140, Kind::far, by_token},
      // Qwen3.8-Flash-Next's heads and lists, on both sides of where the segments are no longer shared out.
      {"real", bf16, 36, 24, 2, 256, 2051, Kind::without_reference, by_token, bf16, true, true, 784, 3},
  };
  std::vector<Case> cases(shapes.size());
  std::ranges::transform(shapes, cases.begin(), attention_case);
  return cases;
}

std::vector<Case> sparse_partials_cases() {
  return {partials_case({"edges", bf16, 12, 3, 1, 256, 300, Kind::small, Layout::by_page}, 0, 3),
          partials_case({"mixed", f16, 12, 18, 1, 64, 1600}, 1, 9),
          partials_case({"non_finite", bf16, 6, 4, 2, 128, 200, Kind::non_finite}, 0, 1)};
}

std::vector<Case> merge_partials_cases() {
  return {merge_case(5, 3, 17, 256, f32, bf16), merge_case(7, 2, 1, 128, bf16, std::nullopt),
          merge_case(3, 5, 70, 64, f16, f32)};
}

}  // namespace samebits::contract
