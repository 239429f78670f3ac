#include "reference/attention.hpp"

#include <fmt/core.h>

#include <cstring>

#include "families/attention/attention_batch.hpp"
#include "families/attention/fp8_cache.hpp"
#include "families/families.hpp"
#include "harness/accuracy.hpp"
#include "samebits/attention.hpp"

namespace samebits::contract {
namespace {

using enum DType;

enum class Kind : std::uint8_t { plain, small, non_finite, long_sum, without_reference };

struct Shape {
  std::string name;
  DType dtype;
  std::int64_t heads, kv_heads, head_size;
  std::vector<Request> requests;
  Kind kind = Kind::plain;
  bool narrow = false;  // Write the dtype of q instead of f32.
  int page_size = 16;
};

// Unused slots hold NaN. `special` goes in a token near the first request's end, which only some rows see.
Fill cache_fill(const PagedBatch& batch, float mean, std::optional<float> special) {
  return [=](const TensorView& cache, const Draw& draw) {
    const Tensor values(cache.dtype, cache.shape);
    fill_random(values, draw.seed, 1.0F, mean);
    fill_bytes(cache, kPoison);
    const std::size_t bytes = cache.strides[1] * size_of(cache.dtype);
    const auto slots = batch.slots(draw.number);
    for (const auto& request : slots) {
      for (const std::int64_t slot : request)
        std::memcpy(cache.as<std::byte>() + slot * bytes, values.as<std::byte>() + slot * bytes, bytes);
    }
    if (special)
      set_value(cache, slots[0].end()[std::isnan(*special) ? -2 : -5] * cache.strides[1] + 3, *special);
  };
}

std::vector<double> gather(const TensorView& cache, const std::vector<std::int64_t>& slots) {
  const std::vector<double> all = values_of(cache);
  const std::int64_t width = cache.strides[1];
  std::vector<double> tokens;
  for (const std::int64_t slot : slots)
    tokens.insert(tokens.end(), all.begin() + slot * width, all.begin() + (slot + 1) * width);
  return tokens;
}

// The bound is that of docs/orders/attention.md. The long sum has equal weights, and so is a plain mean.
std::vector<Expectation> expectations(const Views& views, const Shape& shape, const PagedBatch& batch) {
  const double weight_error = (shape.dtype == bf16 ? 0x1p-8 : 0x1p-11) + 2e-4;
  const double scale = 1 / std::sqrt(static_cast<double>(shape.head_size));
  const auto slots = batch.slots(0);
  Expectation out{"out"};
  std::int64_t row = 0;
  for (std::size_t request = 0; request < slots.size(); ++request) {
    const std::vector<double> k = gather(views["k_cache"], slots[request]);
    const std::vector<double> v = gather(views["v_cache"], slots[request]);
    const std::vector<double> magnitudes = relative_bound(v, 1);
    const auto [rows, end] = shape.requests[request];
    for (int length = end - rows + 1; length <= end; ++length) {
      const std::vector<double> q = values_of(views["q"].slice(0, row++, 1));
      const auto attend = [&](const auto& values) {
        return reference::attention(q, k, values, length, shape.kv_heads, shape.head_size, scale);
      };
      const std::vector<double> mean = attend(v);
      const std::vector<double> mean_magnitude = attend(magnitudes);
      for (std::size_t i = 0; i < mean.size(); ++i) {
        out.exact.push_back(std::isfinite(mean[i]) ? mean[i] : kNan);
        out.bound.push_back(weight_error * (mean_magnitude[i] + std::abs(mean[i])) + 1e-7);
        if (shape.kind != Kind::long_sum) continue;
        double sum = 0;
        for (int token = 0; token < length; ++token)
          sum = add_in_16_bits(sum, v[token * shape.head_size + i % shape.head_size]);
        out.in_16_bits.push_back(sum / length);
      }
    }
  }
  for (auto* list : {&out.exact, &out.bound}) list->resize(views["q"].elements());  // Padding rows are zeros.
  if (!out.in_16_bits.empty()) out.in_16_bits.resize(out.exact.size());
  return {out};
}

Case case_of(const Shape& shape) {
  const PagedBatch batch(shape.requests, shape.page_size);
  const Dims rows{batch.rows(), shape.heads, shape.head_size};
  const Dims cache{batch.pages(), shape.page_size, shape.kv_heads, shape.head_size};
  const bool long_sum = shape.kind == Kind::long_sum;
  const auto special = [&](float value) {
    return shape.kind == Kind::non_finite ? std::optional(value) : std::nullopt;
  };
  const int longest = std::ranges::max(shape.requests, {}, &Request::length).length;
  Case result{.name = fmt::format("{}_h{}_kv{}_d{}_{}", shape.name, shape.heads, shape.kv_heads,
                                  shape.head_size, to_string(shape.dtype)),
              .operands = batch.descriptions(),
              .small = shape.kind == Kind::small};
  result.operands.insert(
      result.operands.end(),
      {input("q", shape.dtype, rows, bell(long_sum ? 0.0F : 3.0F)).by_row().spaced(128),
       input("k_cache", shape.dtype, cache, cache_fill(batch, 0, special(kNan))),
       input("v_cache", shape.dtype, cache, cache_fill(batch, long_sum ? 2 : 0, special(kInfinity)))
           .spaced(64),
       output("out", shape.narrow ? shape.dtype : f32, rows).by_row().spaced(8)});
  result.bind = [longest](const Views& v) {
    return PagedAttention{v["q"],         v["k_cache"],    v["v_cache"],          v["qo_indptr"],
                          v["kv_indptr"], v["kv_indices"], v["kv_last_page_len"], v["out"],
                          longest + 100};
  };
  if (shape.kind != Kind::without_reference)
    result.reference = [=](const Views& v) { return expectations(v, shape, batch); };
  return result;
}

std::vector<Request> repeated(int count, Request (*make)(int)) {
  std::vector<Request> requests(count);
  for (int i = 0; i < count; ++i) requests[i] = make(i);
  return requests;
}

void bake_lengths(PagedAttention op, Session& session) {
  op.kv_last_page_len = session.snapshot(op.kv_last_page_len);
  session.run(op);
}

void scale_by_heads(PagedAttention op, Session& session) {
  op.scale = 1 / std::sqrt(static_cast<float>(op.q.shape[1] * op.q.shape[2]));
  session.run(op);
}

void round_scale_otherwise(PagedAttention op, Session& session) {
  op.scale = std::nextafter(1 / std::sqrt(static_cast<float>(op.q.shape[2])), 1.0F);
  session.run(op);
}

}  // namespace

Spec paged_attention_spec() {
  // Each length of `edges` adds one thing: a second key, step, tile or segment.
  const std::vector<Request> edges{{1, 1}, {1, 2}, {1, 17}, {1, 64}, {1, 65}, {1, 128}, {1, 129}};
  const std::vector<Request> mixed{{1, 1300}, {37, 276}, {0, 64}, {3, 3}, {1, 384}};
  const std::vector<Shape> shapes{
      {"edges", bf16, 4, 1, 128, edges, Kind::small},
      {"chunk", f16, 6, 2, 64, {{30, 140}, {1, 20}}, Kind::small},
      {"chunk", bf16, 8, 1, 128, {{17, 330}}, Kind::small, true},  // More tiles than stages.
      {"chunk", bf16, 4, 1, 256, {{20, 140}}, Kind::small, true},
      {"mixed", bf16, 9, 3, 64, mixed, Kind::plain, true},
      {"mixed", f16, 7, 1, 128, mixed, Kind::plain, false, 400},
      {"mixed", bf16, 12, 1, 256, mixed},
      {"mixed", f16, 2, 2, 256, mixed, Kind::plain, true, 48},
      {"non_finite", bf16, 4, 2, 64, {{16, 136}, {2, 131}}, Kind::non_finite},
      {"non_finite", f16, 2, 2, 128, {{140, 400}, {2, 131}}, Kind::non_finite, true},
      // In a whole tile, which the copy engine loads.
      {"non_finite", bf16, 4, 1, 128, {{100, 256}, {2, 131}}, Kind::non_finite},
      {"non_finite", f16, 2, 1, 256, {{70, 128}}, Kind::non_finite, true},
      {"long_sum", f16, 2, 1, 64, {{1, 17500}}, Kind::long_sum},
      {"many", bf16, 16, 1, 64,
       repeated(300,
                [](int i) {
                  return Request{i % 3, i % 17 + 3};
                })},
      // More requests than the wgmma kernel has threads to search them with.
      {"many", bf16, 3, 1, 128,
       repeated(400,
                [](int i) {
                  return Request{i % 2, i % 5 + 1};
                })},
      // Qwen3-8B's heads, and Qwen3.5's.
      {"decode", bf16, 32, 8, 128,
       repeated(40,
                [](int i) {
                  return Request{1, 100 + 27 * i};
                }),
       Kind::without_reference},
      {"prefill", bf16, 32, 8, 128, {{300, 300}}, Kind::without_reference},
      {"long", bf16, 16, 2, 256, {{4, 17000}}, Kind::without_reference},
  };
  Spec spec{
      .op = PagedAttention::kName,
      .faults = {
          {"lengths baked into the graph", Gate::graphs, "chunk_h6_kv2_d64_f16", bake_lengths},
          {"the scale taken from the hidden size", Gate::accuracy, "chunk_h6_kv2_d64_f16", scale_by_heads},
          {"the scale one ulp away", Gate::bits, "chunk_h6_kv2_d64_f16", round_scale_otherwise}}};
  for (const Shape& shape : shapes) spec.cases.push_back(case_of(shape));
  add_fp8_cache_cases(spec, {"edges_h4_kv1_d128_bf16", "chunk_h6_kv2_d64_f16", "chunk_h4_kv1_d256_bf16",
                             "mixed_h9_kv3_d64_bf16", "mixed_h2_kv2_d256_f16", "non_finite_h2_kv2_d128_f16",
                             "long_sum_h2_kv1_d64_f16"});
  return as_attention(std::move(spec));
}

}  // namespace samebits::contract
