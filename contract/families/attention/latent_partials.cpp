// The two halves of latent attention on ranks that hold whole segments.
#include <fmt/core.h>

#include <cmath>
#include <functional>

#include "families/attention/latent_format.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "ops/attention/latent/partials.hpp"
#include "reference/attention.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using latent::kPartialSize;
constexpr float kScale = 0.11F;
constexpr int kRanks = 3;
constexpr int kRank = 1;
constexpr std::int64_t kSegment = 1024;  // As far as these cases reach.

struct Shape {
  std::string name;
  LatentFormat format;
  std::int64_t heads;
  TokenPages pages;
  std::int64_t max_kv_length;

  [[nodiscard]] std::int64_t segments() const { return ceil_div(ceil_div(max_kv_length, kSegment), kRanks); }
  [[nodiscard]] std::int64_t length(const Views& v, std::int64_t row) const {
    const std::int64_t position = v["positions"].as<std::int32_t>()[row];
    return position < max_kv_length ? position + 1 : 0;
  }

  // The pages are kRank's, but for some first ones and a few others.
  [[nodiscard]] std::vector<Operand> operands() const {
    std::vector<Operand> all = pages.operands();
    all.back().fill = [fill = all.back().fill](const TensorView& view, const Draw& draw) {
      fill(view, draw);
      const std::span listed(view.as<std::int32_t>(), view.elements());
      bool is_first = true;
      for (int i = 0; i < std::ssize(listed); ++i) {
        const int rank = is_first || i % 11 == 5 ? (i / 2 + draw.number + 1) % kRanks : kRank;
        is_first = listed[i] == 0;
        if (listed[i] >= 0) listed[i] = listed[i] * kRanks + rank;
      }
    };
    return all;
  }
};

const std::int32_t* pages_of(const Views& v, std::int64_t row) {
  return v["kv_indices"].as<std::int32_t>() +
         v["kv_indptr"].as<std::int32_t>()[v["requests"].as<std::int32_t>()[row]];
}

int rank_of(const Views& v, std::int64_t row, std::int64_t segment) {
  return static_cast<int>((std::max(pages_of(v, row)[0], 0) + segment) % kRanks);
}

// The level is the order's own choice, so only each segment's mean is compared.
std::vector<double> means_of(const TensorView& sums) {
  const std::vector<double> stored = values_of(sums);
  std::vector<double> means;
  for (auto part = stored.begin(); part != stored.end(); part += kPartialSize) {
    const double weight = part[kLatentSize] == -INFINITY ? 1 : part[kLatentSize + 1];
    std::transform(part, part + kLatentSize, std::back_inserter(means),
                   [=](double sum) { return sum / weight; });
  }
  return means;
}

std::vector<Expectation> expected_partials(const Shape& shape, const Views& v) {
  const LatentFormat& format = shape.format;
  const double weight_error = (format.dtype == bf16 ? 0x1p-8 : 0x1p-11) + 2e-4;
  std::vector<double> cache = format.read(v["cache"]);
  cache = values_of(from_values(format.dtype, {std::ssize(cache)}, {cache.begin(), cache.end()}));
  const std::vector<double> zeros(shape.pages.rows() * shape.heads * shape.segments() * kLatentSize);
  Expectation sums{.operand = "sums", .exact = zeros, .bound = zeros, .read = means_of};
  for (std::int64_t row = 0; row < shape.pages.rows(); ++row) {
    const std::vector<double> q = values_of(v["q"].slice(0, row, 1));
    for (std::int64_t segment = 0; segment * kSegment < shape.length(v, row); ++segment) {
      std::vector<double> keys;
      for (std::int64_t token = segment * kSegment;
           token < std::min((segment + 1) * kSegment, shape.length(v, row)); ++token) {
        const int page = pages_of(v, row)[token / TokenPages::kPageSize];
        if (page < 0 || page % kRanks != kRank || page / kRanks >= TokenPages::kPages) continue;
        const std::int64_t slot = page / kRanks * TokenPages::kPageSize + token % TokenPages::kPageSize;
        std::copy_n(&cache[slot * format.size()], format.size(), std::back_inserter(keys));
      }
      if (keys.empty() || rank_of(v, row, segment) != kRank) continue;
      const auto attend = [&](const std::vector<double>& values) {
        return reference::attention(q, keys, values, keys.size() / format.size(), 1, format.size(), kScale);
      };
      const std::vector<double> mean = attend(keys);
      const std::vector<double> magnitude = attend(relative_bound(keys, 1));
      for (std::int64_t i = 0; i < shape.heads * kLatentSize; ++i) {
        const std::int64_t head = i / kLatentSize;
        const std::int64_t from = head * format.size() + i % kLatentSize;
        const std::int64_t to =
            ((row * shape.heads + head) * shape.segments() + segment / kRanks) * kLatentSize +
            i % kLatentSize;
        sums.exact[to] = mean[from];
        sums.bound[to] = weight_error * (magnitude[from] + std::abs(mean[from])) + 1e-7;
      }
    }
  }
  return {sums};
}

Case partials_case(const Shape& shape) {
  const std::int64_t rows = shape.pages.rows();
  const LatentFormat& format = shape.format;
  Case result{.name = fmt::format("{}_h{}_{}", shape.name, shape.heads, format.name()),
              .operands = shape.operands(),
              .bind =
                  [most = shape.max_kv_length](const Views& v) {
                    return LatentPartials{v["q"], v["cache"], places_in(v), v["sums"],
                                          most,   kScale,     kRanks,       kRank};
                  },
              .reference = std::bind_front(expected_partials, shape),
              .small = shape.max_kv_length < kSegment};
  result.operands.insert(result.operands.end(),
                         {input("q", format.dtype, {rows, shape.heads, format.size()}).by_row().spaced(8),
                          input("cache", format.stored(),
                                {TokenPages::kPages, TokenPages::kPageSize, format.width()}, format.fill(0))
                              .spaced(32),
                          output("sums", f32, {rows, shape.heads, shape.segments(), kPartialSize}).by_row()});
  return result;
}

// One segment in five has no keys.
void fill_partials(const TensorView& sums, const Draw& draw) {
  bell()(sums, draw);
  for (std::int64_t index = 0; index < sums.elements() / kPartialSize; ++index) {
    float* part = sums.as<float>() + index * kPartialSize;
    const std::uint64_t bits = random_bits(draw.seed, index);
    const bool has_keys = bits % 5 != 0;
    if (!has_keys) std::fill_n(part, kLatentSize, 0.0F);
    part[kLatentSize] = has_keys ? static_cast<float>(bits >> 8 & 7) : -INFINITY;
    part[kLatentSize + 1] = has_keys ? 0.5F + std::abs(part[kLatentSize + 1]) : 0;
  }
}

std::vector<Expectation> expected_merge(const Shape& shape, const Views& v) {
  const std::vector<double> sums = values_of(v["sums"]);
  const std::int64_t rows = shape.pages.rows();
  Expectation out{"out"};
  for (std::int64_t i = 0; i < rows * shape.heads * kLatentSize; ++i) {
    const std::int64_t query = i / kLatentSize;
    const std::int64_t row = query / shape.heads;
    double sum = 0;
    double magnitude = 0;
    double weight = 0;
    for (std::int64_t segment = 0; segment * kSegment < shape.length(v, row); ++segment) {
      const double* part = &sums[((rank_of(v, row, segment) * rows * shape.heads + query) * shape.segments() +
                                  segment / kRanks) *
                                 kPartialSize];
      const double factor = std::exp2(part[kLatentSize]);
      sum += factor * part[i % kLatentSize];
      magnitude += factor * std::abs(part[i % kLatentSize]);
      weight += factor * part[kLatentSize + 1];
    }
    const bool is_too_long = v["positions"].as<std::int32_t>()[row] >= shape.max_kv_length;
    out.exact.push_back(is_too_long ? kNan : (weight > 0 ? sum / weight : 0));
    out.bound.push_back(weight > 0 ? 16 * kF32Roundoff * magnitude / weight : 0);
  }
  return {out};
}

Case merge_case(std::int64_t heads, DType out) {
  const Shape shape{"", {}, heads, {{1, 0, 1024, 1025, 3500, 7000, 7001, 7200}}, 7100};
  const std::int64_t rows = shape.pages.rows();
  Case result{.name = fmt::format("h{}_{}", heads, to_string(out)),
              .operands = shape.operands(),
              .bind =
                  [most = shape.max_kv_length](const Views& v) {
                    return LatentMerge{v["sums"], places_in(v), v["out"], most};
                  },
              .reference = std::bind_front(expected_merge, shape),
              .small = true};
  result.operands.insert(
      result.operands.end(),
      {input("sums", f32, {kRanks, rows, heads * shape.segments() * kPartialSize}, fill_partials)
           .by_row(1)
           .spaced(2),
       output("out", out, {rows, heads, kLatentSize}).by_row().spaced(8)});
  return result;
}

void act_as_rank_0(LatentPartials op, Session& session) {
  op.rank = 0;
  session.run(op);
}

void take_all_from_rank_0(LatentMerge op, Session& session) {
  op.sums.strides[0] = 0;
  session.run(op);
}

}  // namespace

Spec latent_partials_spec() {
  const TokenPages edges{{1, 2, 0, 64, 65, 200, 260}};
  const TokenPages segments{{1024, 1025, 70, 2300, 3300, 3300}};
  return {
      .op = LatentPartials::kName,
      .cases = {partials_case({"edges", {bf16}, 3, edges, 250}),
                partials_case({"bundles", {f16, kNvfp4LatentBytes, false}, 70, {{130, 0, 3, 90}, true}, 250}),
                partials_case({"segments", {f16}, 2, segments, 4096}),
                partials_case({"segments", {bf16, kFp8LatentBytes}, 3, segments, 4096})},
      .faults = {{"another rank's segments", Gate::accuracy, "edges_h3_bf16", act_as_rank_0},
                 {"positions baked into the graph", Gate::graphs, "segments_h2_f16",
                  bake_positions<LatentPartials>}},
      .products = Products::sixteen_bit,
      .since = 2};
}

Spec latent_merge_spec() {
  return {.op = LatentMerge::kName,
          .cases = {merge_case(2, f32), merge_case(1, bf16), merge_case(3, f16)},
          .faults = {{"one rank's sums for all", Gate::accuracy, "h2_f32", take_all_from_rank_0},
                     {"positions baked into the graph", Gate::graphs, "h2_f32", bake_positions<LatentMerge>}},
          .since = 2};
}

}  // namespace samebits::contract
