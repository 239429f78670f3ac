// What the contract leaves out: cache layouts, extreme values and bad indices. In a failure, "row" is row *
// heads + head.
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "numerics/formats.hpp"
#include "ops/attention/batch.hpp"

namespace samebits::testing {
namespace {

// Each kernel instantiation, with groups that divide a warp's 16 queries, do not, and exceed them.
constexpr std::array kGeometries{Geometry{DType::bf16, 64, 3, 3},   Geometry{DType::f16, 64, 1, 32},
                                 Geometry{DType::bf16, 128, 2, 4},  Geometry{DType::f16, 128, 1, 7},
                                 Geometry{DType::bf16, 256, 1, 12}, Geometry{DType::f16, 256, 2, 1}};

void expect_twins_bits(const Batch& batch, DType out_dtype = DType::f32, int max_sms = 0) {
  const Tensor expected = batch.attend(Device::cpu(), {}, out_dtype);
  for (const std::string_view variant : gpu_variants(batch.geometry.head_size)) {
    EXPECT_TRUE(same_bits(batch.attend(Device::cuda(), {.variant = variant, .max_sms = max_sms}, out_dtype),
                          expected))
        << variant << ", " << to_string(batch.geometry) << ", out " << to_string(out_dtype);
  }
}

TEST(AttentionGpu, RaggedBatches) {
  SKIP_WITHOUT_GPU();
  int index = 0;
  for (const Geometry& geometry : kGeometries) {
    const Sequence mild(geometry, 1300, 2);
    const Sequence sharp(geometry, 400, 3, 25.0F);  // Levels rise within segments, and weights underflow.
    const int span = 140 / geometry.group + 1;      // More than a wide block.
    const Batch batch(
        geometry,
        {{&mild, 1299, 1300},
         {&sharp, 256 - span / 2, 256 + span / 2},
         {&mild, 64, 64},
         {&mild, -1, 0},
         {&mild, -2, 3},
         {&sharp, 383, 384}},
        {.page_size = index % 2 == 0 ? 16 : 400, .layout = static_cast<Layout>(index % 4), .spare_rows = 2});
    expect_twins_bits(batch);
    expect_twins_bits(batch, geometry.dtype, 1);
    ++index;
  }
}

// More segments than merge_partials takes at once, under a bound far above the length.
TEST(AttentionGpu, LongContext) {
  SKIP_WITHOUT_GPU();
  for (const Geometry& geometry :
       {Geometry{DType::f16, 64, 1, 2}, Geometry{DType::f16, 128, 1, 2}, Geometry{DType::bf16, 256, 1, 2}}) {
    const int length = geometry.head_size == 64 ? 17500 : 4400;
    const Sequence sequence(geometry, length, 4);
    Batch batch(geometry, {{&sequence, length - 2, length}}, {.page_size = 48});
    batch.max_kv_length = 262144;
    batch.scale = 0.11F;
    expect_twins_bits(batch);
  }
}

TEST(AttentionGpu, NonFiniteTokens) {
  SKIP_WITHOUT_GPU();
  for (const Geometry& geometry : kGeometries) {
    const Sequence sequence(geometry, 136, 6);
    set_columns(sequence.v, 122, 3, 2, INFINITY);
    set_columns(sequence.v, 125, 4, 9, -INFINITY);
    set_columns(sequence.v, 130, geometry.head_size - 1, 1, NAN);
    set_columns(sequence.k, 132, 7, 1, INFINITY);  // A logit of either sign.
    set_columns(sequence.k, 134, 9, 1, NAN);
    expect_twins_bits(Batch(geometry, {{&sequence, 120, 136}, {&sequence, 130, 131}}));
  }
}

// With a head to a row, a wide block's own rows reach into three tiles.
TEST(AttentionGpu, NonFiniteValuesInSeveralTilesOfABlock) {
  SKIP_WITHOUT_GPU();
  const Geometry geometry{DType::f16, 128, 2, 1};
  const Sequence sequence(geometry, 500, 9);
  for (const int token : {245, 300, 360, 499}) set_columns(sequence.v, token, token % 100, 20, INFINITY);
  expect_twins_bits(Batch(geometry, {{&sequence, 240, 500}}));
}

// The wgmma kernel has a loader and a search for requests of its own.
class AttentionGpuAtHeadSize : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, AttentionGpuAtHeadSize, ::testing::Values(64, 128, 256),
                         ::testing::PrintToStringParamName());

// Sums that are subnormal or signed zeros, in rows whose neighbours go on into another segment.
TEST_P(AttentionGpuAtHeadSize, TinyValuesAndHugeLogits) {
  SKIP_WITHOUT_GPU();
  const Geometry geometry{DType::bf16, GetParam(), 1, 2};
  for (const float sharpness : {2.0F, 60.0F, 2e6F}) {
    SCOPED_TRACE(sharpness);
    const Sequence sequence(geometry, 260, 7, sharpness);
    for (int token = 0; token < 260; ++token) {
      set_columns(sequence.v, token, 0, 1, token < 128 ? -0.0F : -1e-30F);
      set_columns(sequence.v, token, 1, 1, token < 128 ? -1e-30F : -0.0F);
      set_columns(sequence.v, token, 2, 1, -1e-38F);
      set_columns(sequence.v, token, 3, 1, 3e38F);
    }
    expect_twins_bits(Batch(geometry, {{&sequence, 243, 260}}));
  }
}

TEST_P(AttentionGpuAtHeadSize, BadIndices) {
  SKIP_WITHOUT_GPU();
  constexpr int kHuge = std::numeric_limits<int>::max();
  const Geometry geometry{.head_size = GetParam(), .kv_heads = 1};
  const Sequence sequence(geometry, 150, 8);
  const auto spoiled = [&](const char* what, const std::function<void(Batch&)>& spoil) {
    SCOPED_TRACE(what);
    Batch batch(geometry, {{&sequence, 8, 10}, {&sequence, 120, 150}}, {.spare_rows = 1});
    spoil(batch);
    expect_twins_bits(batch);
  };
  spoiled("past the bound", [](Batch& batch) { batch.max_kv_length = 128; });
  spoiled("negative page", [](Batch& batch) { batch.kv_indices[9] = -1; });
  spoiled("page past the cache", [](Batch& batch) { batch.kv_indices[10] = kHuge; });
  spoiled("last page too long", [](Batch& batch) { batch.kv_last_page_len[1] = 17; });
  spoiled("pages past the list", [](Batch& batch) { batch.kv_indptr[2] = kHuge; });
  spoiled("rows past q", [](Batch& batch) { batch.qo_indptr[2] = kHuge; });
  spoiled("rows descend", [](Batch& batch) { batch.qo_indptr[1] = -kHuge; });
  expect_twins_bits(Batch(geometry, {}, {.spare_rows = 2}));
}

}  // namespace
}  // namespace samebits::testing
