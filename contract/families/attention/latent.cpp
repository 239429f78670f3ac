// Latent attention, and the write to its cache.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "families/attention/fp8_cache.hpp"
#include "families/attention/latent_format.hpp"
#include "families/attention/token_rows.hpp"
#include "families/families.hpp"
#include "families/narrowing.hpp"
#include "families/on_host.hpp"
#include "harness/accuracy.hpp"
#include "ops/attention/latent/op.hpp"
#include "reference/attention.hpp"
#include "reference/norm.hpp"
#include "samebits/latent_attention.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Format = LatentFormat;
constexpr float kEpsilon = 1e-6F;
constexpr float kScale = 0.11F;

// A code is within a step of its value, and the step within a sixteenth of a sixth of the group's largest, or
// within e4m3's least unit.
void allow_for_nvfp4(Expectation& expected, std::size_t first) {
  constexpr std::size_t kGroup = 16;
  const double token_scale = largest_of_group(expected, first, kLatentSize) / (6 * 448);
  for (std::size_t group = first; group < first + kLatentSize; group += kGroup) {
    const double step = largest_of_group(expected, group, kGroup) / 6 * 17 / 16 + 6 * token_scale * 0x1p-10;
    for (std::size_t i = group; i < group + kGroup; ++i) expected.bound[i] += step;
  }
}

std::vector<Expectation> expected_write(const Format& format, bool interleaved, const Views& v) {
  Expectation rows{"", values_of(v["latent"]), std::vector<double>(v["latent"].elements())};
  const std::vector<double> normed = reference::rms_norm(values_of(v["latent"].slice(1, 0, kLatentSize)),
                                                         values_of(v["weight"]), kLatentSize, kEpsilon);
  for (std::size_t i = 0; i < normed.size(); ++i) {
    const std::size_t place = i / kLatentSize * format.size() + i % kLatentSize;
    rows.exact[place] = normed[i];
    rows.bound[place] = std::abs(normed[i]) * kNormRoundings * kF32Roundoff;
  }
  if (format.has_rotary) rotate_columns(rows, format.size(), kLatentSize, interleaved, v);

  if (!format.is_plain()) rows.bound = bound_after_narrowing(rows, format.dtype);
  for (std::size_t first = 0; first < rows.exact.size(); first += format.size()) {
    if (format.full_width == kNvfp4LatentBytes) allow_for_nvfp4(rows, first);
    for (std::size_t group = 0; group < kLatentSize && format.full_width == kFp8LatentBytes; group += 128)
      allow_for_fp8(rows, first + group, 128);
  }
  const auto read = std::bind_front(&Format::read, format);
  const Expectation cache =
      after_writing({.operand = "cache", .exact = read(v["cache"]), .read = read}, rows, v);
  if (!format.has_rotary) return {cache};
  Expectation q{"q_out", values_of(v["q"]), std::vector<double>(v["q"].elements())};
  rotate_columns(q, kLatentRotarySize, 0, interleaved, v);
  return {q, cache};
}

// Row 0 has a NaN, row 1 is all zeros, and row 4 has one large value.
Case write_case(std::int64_t rows, std::int64_t heads, Format format, DType weight, bool interleaved) {
  std::vector<std::pair<std::int64_t, float>> special{{200, kNan}, {4 * format.size() + 77, 3e4F}};
  for (int i = 0; i < kLatentSize; ++i) special.emplace_back(format.size() + i, 0.0F);
  const Dims q{rows, heads, kLatentRotarySize};
  Case result{.name = fmt::format("m{}_h{}_{}", rows, heads, format.name()),
              .operands = new_rows(rows),
              .bind =
                  [interleaved](const Views& v) {
                    return LatentCacheWrite{v["latent"], v["weight"], v["q"],     v["positions"],
                                            v["table"],  v["slots"],  v["cache"], v["q_out"],
                                            kEpsilon,    interleaved};
                  },
              .reference = std::bind_front(expected_write, format, interleaved),
              .small = rows < 10};
  result.operands.insert(
      result.operands.end(),
      {input("latent", format.dtype, {rows, format.size()}).with(special).by_row().spaced(8),
       input("weight", weight, {kLatentSize}), input("q", format.dtype, q).by_row().spaced(16),
       state("cache", format.stored(), {rows, kWrittenPageSize, format.width()}, format.fill(0))
           .by_row()
           .spaced(16),
       output("q_out", format.dtype, q).by_row().spaced(8)});
  return result;
}

Case bare_case(Format format, DType weight) {
  format.has_rotary = false;
  Case result = write_case(9, 1, format, weight, false);
  result.name = format.name();
  std::erase_if(result.operands,
                [](const Operand& operand) { return operand.name == "q" || operand.name == "q_out"; });
  result.bind = [](const Views& v) {
    return BareLatentWrite{v["latent"], v["weight"], v["slots"], v["cache"], kEpsilon};
  };
  return result;
}

enum class Kind : std::uint8_t { plain, small, long_sum, without_reference };

struct Shape {
  std::string name;
  Format format;
  std::int64_t heads;
  TokenPages pages;
  Kind kind = Kind::plain;
  std::int64_t listed = 0;  // Zero: it is dense.
  bool narrow = false;      // Write the dtype of q instead of f32.
  int max_kv_length = 1 << 15;
};

// Ascending, with a few holes.
std::int32_t listed_token(const Shape& shape, std::int64_t index, const Draw& draw) {
  const std::int64_t spacing =
      std::max<std::int64_t>(shape.pages.lengths[index / shape.listed] / shape.listed, 1);
  const std::uint64_t bits = random_bits(draw.seed, index);
  return static_cast<std::int32_t>(bits % 16 == 0 ? -1
                                                  : index % shape.listed * spacing + (bits >> 8) % spacing);
}

// The bound is that of docs/orders/attention.md. The long sum has equal weights, and so is a plain mean.
std::vector<Expectation> expected_output(const Shape& shape, const Views& v) {
  const Format& format = shape.format;
  const DType dtype = format.dtype;
  const double weight_error = (dtype == bf16 ? 0x1p-8 : 0x1p-11) + 2e-4;
  std::vector<double> cache = shape.format.read(v["cache"]);
  cache = values_of(from_values(dtype, {std::ssize(cache)}, {cache.begin(), cache.end()}));

  Expectation out{"out"};
  for (std::int64_t row = 0; row < shape.pages.rows(); ++row) {
    const std::int64_t position = v["positions"].as<std::int32_t>()[row];
    std::vector<double> keys;
    for (std::int64_t place = 0;
         place <= (shape.listed > 0 ? std::min(position, shape.listed - 1) : position); ++place) {
      const std::int64_t slot = slot_of(
          v, row, shape.listed > 0 ? v["tokens"].as<std::int32_t>()[row * shape.listed + place] : place);
      if (slot >= 0) std::copy_n(&cache[slot * format.size()], format.size(), std::back_inserter(keys));
    }
    const std::size_t length = keys.size() / format.size();
    const std::vector<double> q = values_of(v["q"].slice(0, row, 1));
    const auto attend = [&](const std::vector<double>& values) {
      return length == 0 ? std::vector<double>(q.size())
                         : reference::attention(q, keys, values, length, 1, format.size(), kScale);
    };
    const std::vector<double> mean = attend(keys);
    const std::vector<double> magnitude = attend(relative_bound(keys, 1));
    for (std::size_t i = 0; i < mean.size(); ++i) {
      if (i % format.size() >= kLatentSize) continue;
      out.exact.push_back(position < shape.max_kv_length ? mean[i] : kNan);
      out.bound.push_back(weight_error * (magnitude[i] + std::abs(mean[i])) + 1e-7);
      if (shape.kind != Kind::long_sum) continue;
      double sum = 0;
      for (std::size_t token = 0; token < length; ++token)
        sum = add_in_16_bits(sum, keys[token * format.size() + i]);
      out.in_16_bits.push_back(sum / static_cast<double>(length));
    }
  }
  return {out};
}

Case attention_case(const Shape& shape) {
  const std::int64_t rows = shape.pages.rows();
  const Format& format = shape.format;
  const bool is_long = shape.kind == Kind::long_sum;
  Case result{.name = fmt::format("{}_h{}_{}", shape.name, shape.heads, format.name()),
              .operands = shape.pages.operands(),
              .bind =
                  [most = shape.max_kv_length](const Views& v) {
                    return LatentAttention{v["q"], v["cache"], places_in(v),    v["out"],
                                           most,   kScale,     v.find("tokens")};
                  },
              .small = shape.kind == Kind::small};
  result.operands.insert(
      result.operands.end(),
      {input("q", format.dtype, {rows, shape.heads, format.size()}, bell(is_long ? 0 : 1)).by_row().spaced(8),
       input("cache", format.stored(), {TokenPages::kPages, TokenPages::kPageSize, format.width()},
             format.fill(is_long ? 4 : 0))
           .spaced(32),
       output("out", shape.narrow ? format.dtype : f32, {rows, shape.heads, kLatentSize})
           .by_row()
           .spaced(8)});
  if (shape.listed > 0)
    result.operands.push_back(
        input("tokens", i32, {rows, shape.listed}, integers(std::bind_front(listed_token, shape)))
            .by_row()
            .spaced(1, 1));
  if (shape.kind != Kind::without_reference) result.reference = std::bind_front(expected_output, shape);
  return result;
}

template <class Op>
void weaken_the_norm(Op op, Session& session) {
  op.epsilon = 1;
  session.run(op);
}

void bake_slots(LatentCacheWrite op, Session& session) {
  op.slots = session.snapshot(op.slots);
  session.run(op);
}

void scale_by_the_row(LatentAttention op, Session& session) {
  op.scale = 1 / std::sqrt(float{kLatentRowSize});
  session.run(op);
}

void reverse_the_lists(LatentAttention op, Session& session) {
  if (op.tokens)
    op.tokens = changed_on_host(*op.tokens, session,
                                [](std::span<std::int32_t> list) { std::ranges::reverse(list); });
  session.run(op);
}

void ignore_the_lists(LatentAttention op, Session& session) {
  op.tokens.reset();
  session.run(op);
}

}  // namespace

Spec latent_cache_write_spec() {
  return {
      .op = LatentCacheWrite::kName,
      .cases = {write_case(9, 2, {bf16}, bf16, true), write_case(8, 9, {f16, kFp8LatentBytes}, f32, false),
                write_case(9, 3, {bf16, kNvfp4LatentBytes}, f16, true),
                write_case(40, 64, {bf16, kFp8LatentBytes}, bf16, true),
                write_case(40, 1, {f16, kNvfp4LatentBytes}, f32, false)},
      .faults = {{"halves rotated for pairs", Gate::accuracy, "m9_h2_bf16",
                  rotate_otherwise<LatentCacheWrite>},
                 {"a norm that is too weak", Gate::accuracy, "m9_h3_bf16_nvfp4",
                  weaken_the_norm<LatentCacheWrite>},
                 {"slots baked into the graph", Gate::graphs, "m9_h2_bf16", bake_slots}},
      .since = 2};
}

Spec bare_latent_write_spec() {
  return {.op = BareLatentWrite::kName,
          .cases = {bare_case({bf16}, bf16), bare_case({f16, kFp8LatentBytes}, f32),
                    bare_case({bf16, kNvfp4LatentBytes}, f16)},
          .faults = {{"a norm that is too weak", Gate::accuracy, "bf16", weaken_the_norm<BareLatentWrite>}},
          .since = 2};
}

Spec latent_attention_spec() {
  // Each length of `edges` adds one thing: a second key, tile or lap of the ring. The last is too long.
  const TokenPages edges{{1, 2, 0, 64, 65, 200, 260}};
  const TokenPages segments{{1024, 1025, 70, 2300, 2300}, true};
  const std::vector<Shape> shapes{
      {"edges", {bf16}, 3, edges, Kind::small, 0, false, 250},
      {"edges", {f16, kFp8LatentBytes}, 2, edges, Kind::small, 70, true},
      {"edges", {bf16, kNvfp4LatentBytes}, 17, edges, Kind::small, 0, true},
      // A wgmma block's heads, and a few more.
      {"bundles", {f16}, 70, {{130, 0, 3}}, Kind::small},
      {"bare", {bf16, kLatentRowSize, false}, 3, edges, Kind::small, 70},
      {"bare", {f16, kFp8LatentBytes, false}, 2, edges},
      {"bare", {bf16, kNvfp4LatentBytes, false}, 2, edges},
      {"segments", {f16}, 2, segments},
      {"segments", {bf16, kFp8LatentBytes}, 3, segments},
      {"segments", {f16, kNvfp4LatentBytes}, 1, segments, Kind::plain, 1100},
      {"listed", {bf16}, 2, {{500, 500, 900}}, Kind::plain, 150},
      {"long_sum", {f16}, 1, {{17500}}, Kind::long_sum},
      // GLM-5's heads and lists.
      {"real", {bf16, kNvfp4LatentBytes}, 64, {{9000, 9000, 3000}}, Kind::without_reference, 2048, true},
  };
  Spec spec{
      .op = LatentAttention::kName,
      .faults = {{"the scale taken from the cache's row", Gate::accuracy, "edges_h3_bf16", scale_by_the_row},
                 {"the lists walked backwards", Gate::bits, "listed_h2_bf16", reverse_the_lists},
                 {"the lists ignored", Gate::accuracy, "listed_h2_bf16", ignore_the_lists},
                 {"positions baked into the graph", Gate::graphs, "edges_h3_bf16",
                  bake_positions<LatentAttention>}},
      .products = Products::sixteen_bit,
      .since = 2};
  for (const Shape& shape : shapes) spec.cases.push_back(attention_case(shape));
  return spec;
}

}  // namespace samebits::contract
