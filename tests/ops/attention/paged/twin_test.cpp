#include <algorithm>
#include <cmath>
#include <span>

#include "numerics/formats.hpp"
#include "ops/attention/batch.hpp"
#include "reference/attention.hpp"

namespace samebits::testing {
namespace {

TensorView rows(const Tensor& out, int first, int count = 1) { return out.view().slice(0, first, count); }

bool all_nan(const TensorView& view) {
  return std::ranges::all_of(values_of(view), [](double value) { return std::isnan(value); });
}

bool all_zero(const TensorView& view) {
  return std::ranges::all_of(values_of(view),
                             [](double value) { return value == 0 && !std::signbit(value); });
}

// The largest error of a chunk, as a share of the bound in docs/orders/attention.md.
double share_of_bound(const Geometry& geometry, const Chunk& chunk, std::optional<float> scale = {}) {
  Batch batch(geometry, {chunk});
  batch.scale = scale;
  const Tensor out = batch.attend();
  const std::vector<double> k = values_of(chunk.sequence->k);
  const std::vector<double> v = values_of(chunk.sequence->v);
  std::vector<double> magnitudes = v;
  for (double& value : magnitudes) value = std::abs(value);
  const double weight_error = (geometry.dtype == DType::bf16 ? 0x1p-8 : 0x1p-11) + 2e-4;
  double worst = 0;
  for (int position = chunk.first; position < chunk.end; ++position) {
    const auto mean_of = [&](const std::vector<double>& values) {
      return reference::attention(values_of(chunk.sequence->query(position)), k, values, position + 1,
                                  geometry.kv_heads, geometry.head_size,
                                  scale ? *scale : 1 / std::sqrt(geometry.head_size));
    };
    const std::vector<double> expected = mean_of(v);
    const std::vector<double> mean_magnitude = mean_of(magnitudes);
    const std::vector<double> got = values_of(rows(out, position - chunk.first));
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double bound = weight_error * (mean_magnitude[i] + std::abs(expected[i])) + 1e-7;
      worst = std::isnan(got[i]) ? INFINITY : std::max(worst, std::abs(got[i] - expected[i]) / bound);
    }
  }
  return worst;
}

TEST(AttentionTwin, IsWithinItsBoundOfTheReference) {
  for (const Geometry& geometry : {Geometry{DType::bf16, 64, 3, 3}, Geometry{DType::f16, 64, 2, 1},
                                   Geometry{DType::f16, 128, 1, 7}, Geometry{DType::bf16, 256, 1, 2}}) {
    for (const float sharpness : {0.5F, 4.0F, 30.0F}) {
      SCOPED_TRACE(to_string(geometry) + ", sharpness " + std::to_string(sharpness));
      const Sequence sequence(geometry, 1400, 1, sharpness);
      EXPECT_LT(share_of_bound(geometry, {&sequence, 0, 20}), 1);
      EXPECT_LT(share_of_bound(geometry, {&sequence, 127, 130}, 0.05F), 1);
      EXPECT_LT(share_of_bound(geometry, {&sequence, 1399, 1400}), 1);
    }
  }
}

TEST(AttentionTwin, TakesLogitsFarFromZero) {
  const Geometry geometry{DType::f16, 64, 1, 2};
  for (const float offset : {-300.0F, 300.0F}) {
    const Sequence sequence(geometry, 300, 2);
    for (int token = 0; token < 300; ++token) set_columns(sequence.k, token, 0, 1, offset);
    set_columns(sequence.q, 299 % static_cast<int>(sequence.q.view().shape[0]), 0, 1, 8.0F);
    EXPECT_LT(share_of_bound(geometry, {&sequence, 299, 300}), 1);
  }
}

TEST(AttentionTwin, ARowHasTheSameBitsInAnyChunkBatchOrPages) {
  const Geometry geometry;
  const Sequence sequence(geometry, 290, 3);
  const Sequence other(geometry, 70, 4);
  const Tensor whole = Batch(geometry, {{&sequence, 0, 290}}).attend();
  int first = 0;
  int cut = 0;
  for (const int end : {1, 8, 63, 64, 65, 128, 129, 250, 289, 290}) {
    const Paging paging{
        .page_size = 16 * (1 + cut % 5), .layout = static_cast<Layout>(cut % 4), .seed = 7U + cut};
    const Tensor out = Batch(geometry, {{&other, 70 - cut, 70}, {&sequence, first, end}}, paging).attend();
    EXPECT_TRUE(same_bits(rows(out, cut, end - first), rows(whole, first, end - first))) << end;
    first = end;
    ++cut;
  }
}

TEST(AttentionTwin, NarrowsTheF32ResultOnce) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Geometry geometry{.dtype = dtype};
    const Sequence sequence(geometry, 150, 5);
    const Batch batch(geometry, {{&sequence, 147, 150}});
    const Tensor wide = batch.attend();
    const std::vector<float> values(wide.as<float>(), wide.as<float>() + wide.view().elements());
    EXPECT_TRUE(
        same_bits(batch.attend(Device::cpu(), {}, dtype), from_values(dtype, wide.view().shape, values)));
  }
}

TEST(AttentionTwin, NonFiniteTokensReachOnlyLaterRows) {
  const Geometry geometry{.kv_heads = 1, .group = 1};
  const Sequence sequence(geometry, 40, 6);
  const Tensor clean = Batch(geometry, {{&sequence, 0, 40}}).attend();
  set_columns(sequence.v, 21, 0, 4, INFINITY);
  set_columns(sequence.k, 30, 5, 1, NAN);
  const Tensor out = Batch(geometry, {{&sequence, 0, 40}}).attend();
  EXPECT_TRUE(same_bits(rows(out, 0, 21), rows(clean, 0, 21)));
  EXPECT_TRUE(all_nan(rows(out, 21, 9).slice(2, 0, 4)));
  EXPECT_TRUE(same_bits(rows(out, 21, 9).slice(2, 4, 60), rows(clean, 21, 9).slice(2, 4, 60)));
  EXPECT_TRUE(all_nan(rows(out, 30, 10)));
}

TEST(AttentionTwin, LogitsPastTheLimitGiveNan) {
  const Geometry geometry;
  for (const float key : {-1e9F, 1e9F}) {
    const Sequence sequence(geometry, 1, 7);
    set_columns(sequence.q, 0, 0, 1, 1.0F);
    set_columns(sequence.k, 0, 0, 1, key);
    EXPECT_TRUE(all_nan(Batch(geometry, {{&sequence, 0, 1}}).attend()));
  }
}

TEST(AttentionTwin, PaddingRowsGetZeros) {
  const Geometry geometry;
  const Sequence sequence(geometry, 5, 8);
  const Tensor out = Batch(geometry, {{&sequence, -1, 0}, {&sequence, -2, 5}}, {.spare_rows = 2}).attend();
  EXPECT_TRUE(all_zero(rows(out, 0, 5)));
  EXPECT_TRUE(same_bits(rows(out, 5, 5), Batch(geometry, {{&sequence, 0, 5}}).attend()));
  EXPECT_TRUE(all_zero(rows(out, 10, 2)));
  EXPECT_TRUE(all_zero(Batch(geometry, {}, {.spare_rows = 1}).attend()));
  EXPECT_EQ(Batch(geometry, {}).attend().view().elements(), 0);
}

TEST(AttentionTwin, BadIndicesGiveNanInTheRowsThatTheyTouch) {
  const Geometry geometry;
  const Sequence sequence(geometry, 40, 9);
  const auto make = [&] { return Batch(geometry, {{&sequence, 8, 10}, {&sequence, 0, 40}}); };
  const Tensor clean = make().attend();
  const auto expect_nan_from = [&](int row, const std::function<void(Batch&)>& spoil) {
    Batch batch = make();
    spoil(batch);
    const Tensor out = batch.attend();
    EXPECT_TRUE(same_bits(rows(out, 0, row), rows(clean, 0, row))) << row;
    EXPECT_TRUE(all_nan(rows(out, row, 42 - row))) << row;
  };
  expect_nan_from(2 + 33, [](Batch& batch) { batch.max_kv_length = 33; });
  expect_nan_from(2 + 16, [](Batch& batch) { batch.kv_indices[2] = -1; });
  expect_nan_from(2 + 32, [](Batch& batch) { batch.kv_indices[3] = batch.page_count; });
  expect_nan_from(2, [](Batch& batch) { batch.kv_last_page_len[1] = 17; });
  expect_nan_from(2, [](Batch& batch) { batch.kv_indptr[2] = 5; });
  expect_nan_from(0, [](Batch& batch) { batch.qo_indptr[2] = 43; });
  expect_nan_from(0, [](Batch& batch) { batch.qo_indptr[2] = 1; });
}

TEST(AttentionChecks, RefusalsNameTheArgument) {
  const Tensor q(DType::bf16, {3, 4, 64});
  const Tensor out(DType::f32, {3, 4, 64});
  const Tensor cache(DType::bf16, {2, 32, 2, 64});
  const Tensor indptr = int_tensor({0, 1});
  const Tensor one = int_tensor({1});
  const PagedAttention good{q, cache, cache, indptr, indptr, one, one, out, 32};
  EXPECT_EQ(plan(good).variant, "twin");
  const auto refused = [&](const std::string& words, const std::function<void(PagedAttention&)>& spoil) {
    PagedAttention op = good;
    spoil(op);
    EXPECT_TRUE(refuses([&] { plan(op); }, words)) << words;
  };
  refused("page size", [&](auto& op) { op.k_cache = op.v_cache = cache.view().slice(1, 0, 24); });
  refused("head size", [&](auto& op) { op.k_cache = op.v_cache = cache.view().slice(3, 0, 32); });
  refused("2^31 slots", [](auto& op) { op.k_cache.shape[0] = op.v_cache.shape[0] = 1 << 26; });
  refused("v_cache must have shape", [](auto& op) { op.v_cache.shape[0] = 1; });
  refused("q must be bf16", [](auto& op) { op.q.dtype = DType::f16; });
  refused("q's 3 heads", [](auto& op) { op.q.shape[1] = 3; });
  refused("q must have rows aligned", [](auto& op) { op.q.strides[0] += 1; });
  refused("q must have a contiguous", [](auto& op) { op.q.strides[2] = 2; });
  refused("out must be f32 or bf16", [](auto& op) { op.out.dtype = DType::f16; });
  refused("out must not overlap q", [](auto& op) { op.out = op.q; });
  refused("out overlaps itself", [](auto& op) { op.out.strides[0] = 0; });
  refused("qo_indptr must have shape", [&](auto& op) { op.qo_indptr = one; });
  refused("kv_indices must be i32", [](auto& op) { op.kv_indices.dtype = DType::f32; });
  refused("max_kv_length", [](auto& op) { op.max_kv_length = 0; });
  refused("scale", [](auto& op) { op.scale = -1.0F; });
  refused("scale", [](auto& op) { op.scale = NAN; });
}

}  // namespace
}  // namespace samebits::testing
