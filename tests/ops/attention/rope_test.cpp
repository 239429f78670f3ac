#include "reference/rope.hpp"

#include <fmt/core.h>

#include "ops/attention/rope/op.hpp"
#include "samebits/rope.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

// Rotates x as q, with no k.
Tensor rotated(const TensorView& x, const std::vector<std::int32_t>& positions, const TensorView& table,
               DType dtype = DType::f32) {
  Tensor out = poisoned(dtype, x.shape);
  run(Rope{x, x.slice(1, 0, 0), from_integers(positions), table, out, out.view().slice(1, 0, 0)});
  return out;
}

// Of 7 heads, 4 are q, 2 are k and the last is left alone.
Rope fused_rope(const TensorView& qkv, const TensorView& positions, const TensorView& table,
                const TensorView& out) {
  return {qkv.slice(1, 0, 4), qkv.slice(1, 4, 2), positions, table, out.slice(1, 0, 4), out.slice(1, 4, 2)};
}

TEST(RopeTable, FollowsReference) {
  for (const RopeConfig& config : {RopeConfig{8192, 64, 1e5}, RopeConfig{8192, 128, 5e5, Llama3Scaling{}}}) {
    const Tensor table = make_rope_table(config);
    const std::int64_t half = config.rotary_size / 2;
    for (const int position : {0, 1, 77, 8191}) {
      const float* row = table.as<float>() + position * config.rotary_size;
      for (std::int64_t pair = 0; pair < half; ++pair) {
        const double angle = position * reference::rope_frequency(config, pair);
        // The frequency has two f32 roundings, which llama3's blend can triple, and then the angle two.
        const double bound = (8 * angle + 1) * kF32Roundoff;
        EXPECT_NEAR(row[pair], std::cos(angle), bound) << position << ", " << pair;
        EXPECT_NEAR(row[half + pair], std::sin(angle), bound) << position << ", " << pair;
      }
    }
  }
}

TEST(RopeTable, RefusesBadConfigs) {
  EXPECT_TRUE(refuses([] { make_rope_table({8, 7}); }, "rotary_size"));
  EXPECT_TRUE(refuses([] { make_rope_table({-1, 8}); }, "positions"));
  EXPECT_TRUE(refuses([] { make_rope_table({8, 8, 0.0}); }, "theta"));
  EXPECT_TRUE(refuses([] { make_rope_table({8, 8, 1e4, Llama3Scaling{.factor = 0}}); }, "factor"));
}

TEST(Rope, FollowsReferenceAndRoundsOnce) {
  const std::vector<std::int32_t> positions{3, 0, 15, 7};
  for (const std::int64_t rotary_size : {64, 20}) {
    const RopeConfig config{16, rotary_size};
    const Tensor table = make_rope_table(config);
    for (const DType dtype : kFloatDTypes) {
      const Tensor x = random_tensor(dtype, {4, 3, 64}, 1);
      const Tensor out = rotated(x, positions, table);
      EXPECT_LT(relative_error(values_of(out), reference::rope(values_of(x), positions, 64, config)), 1e-6);
      EXPECT_TRUE(same_bits(rotated(x, positions, table, dtype), converted(out, dtype)));
    }
  }
}

TEST(Rope, RotatesAFusedBufferInPlace) {
  const Tensor table = make_rope_table({16, 32});
  const Tensor before = random_tensor(DType::bf16, {2, 7, 32}, 2);
  const Tensor expected = rotated(before, {5, 9}, table, DType::bf16);
  copy(before.view().slice(1, 6, 1), expected.view().slice(1, 6, 1));
  run(fused_rope(before, from_integers({5, 9}), table, before));
  EXPECT_TRUE(same_bits(before, expected));
}

TEST(Rope, CopiesPaddingAndMarksPositionsPastTheTable) {
  const Tensor x = from_values(DType::f32, {2, 1, 3}, {1, 2, 3, 4, 5, 6});
  EXPECT_TRUE(same_bits(rotated(x, {-1, 4}, make_rope_table({4, 2})),
                        from_values(DType::f32, {2, 1, 3}, {1, 2, 3, kNan, kNan, 6})));
}

TEST(Rope, TakesNoTokensAndRefusesBadArguments) {
  const Tensor table = make_rope_table({4, 8});
  const Tensor x(DType::f32, {1, 2, 8});
  EXPECT_NO_THROW(rotated(Tensor(DType::f32, {0, 2, 8}), {}, table));
  EXPECT_TRUE(refuses([&] { rotated(x, {0, 1}, table); }, "positions must have shape [1]"));
  EXPECT_TRUE(refuses([&] { rotated(x, {0}, make_rope_table({4, 10})); }, "at most the head size 8"));
  EXPECT_TRUE(refuses([&] { run(Rope{x, x, from_integers({0}), table, x, x}); }, "q_out must not overlap k"));
  EXPECT_TRUE(refuses(
      [&] {
        run(Rope{x, x.view().reshape({16}), from_integers({0}), table, x, x});
      },
      "k must have rank 3"));
}

TEST(RopeGpu, VariantsMatchTwin) {
  SKIP_WITHOUT_GPU();
  std::set<std::string_view> ran;
  const Tensor positions = from_integers({3, 0, -1, 99, 100, INT32_MAX, 41});
  for (const auto& [head_size, rotary_size] :
       {std::pair{64, 64}, {128, 128}, {256, 64}, {37, 22}, {1024, 512}}) {
    const Tensor table = make_rope_table({100, rotary_size});
    for (const DType dtype : kFloatDTypes) {
      SCOPED_TRACE(fmt::format("head size {}, rotary size {}, {}", head_size, rotary_size, to_string(dtype)));
      const Tensor qkv = random_tensor(dtype, {7, 7, head_size}, 3);
      set_value(qkv, 1, -kNan);
      expect_kernels_match_twin(
          {qkv, positions, table, poisoned(DType::f32, {7, 6, head_size})},
          [](const Buffers& b) { return fused_rope(b[0], b[1], b[2], b[3]); }, ran);
      expect_kernels_match_twin(
          {qkv, positions, table}, [](const Buffers& b) { return fused_rope(b[0], b[1], b[2], b[0]); }, ran);
    }
  }
  EXPECT_EQ(ran.size(), rope_kernels().size());
}

}  // namespace
}  // namespace samebits::testing
