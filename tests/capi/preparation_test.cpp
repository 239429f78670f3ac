// The C functions that are not ops give what their C++ forms give.
#include <gtest/gtest.h>

#include <random>

#include "capi/to_c.hpp"
#include "numerics/formats.hpp"

namespace samebits::testing {
namespace {

std::string bytes_of(const TensorView& view) { return {view.as<const char>(), view.span_bytes()}; }

Tensor random_words(const Dims& shape, std::mt19937& random) {
  Tensor words(DType::i16, shape);
  std::generate_n(words.as<std::uint16_t>(), shape.product(), std::ref(random));
  return words;
}

TEST(CApi, MakesRopeTables) {
  const samebits_llama3_scaling scaling{32, 1, 4, 16};
  auto config = initialised<samebits_rope_config>();
  config.positions = 40;
  config.rotary_size = 16;
  config.llama3 = &scaling;
  const Tensor table(DType::f32, {40, 16});
  EXPECT_EQ(samebits_make_rope_table(&config, table.as<float>(), 639), SAMEBITS_INVALID_ARGUMENT);
  ASSERT_EQ(samebits_make_rope_table(&config, table.as<float>(), 640), SAMEBITS_OK);
  EXPECT_EQ(bytes_of(table),
            bytes_of(make_rope_table({.positions = 40, .rotary_size = 16, .llama3 = {{32, 1, 4, 16}}})));

  const samebits_llama3_scaling unset{};
  config.llama3 = &unset;
  EXPECT_EQ(samebits_make_rope_table(&config, table.as<float>(), 640), SAMEBITS_INVALID_ARGUMENT);
}

TEST(CApi, CountsSegments) {
  std::int64_t segments = 0;
  std::int64_t start = 0;
  ASSERT_EQ(samebits_attention_segments(1, 2051, 128, &segments), SAMEBITS_OK);
  ASSERT_EQ(samebits_attention_segment_start(1, 3, 256, &start), SAMEBITS_OK);
  EXPECT_EQ(segments, attention_segments(2051, 128));
  EXPECT_EQ(start, attention_segment_start(3, 256));
}

TEST(CApi, PreparesExl3Weights) {
  std::mt19937 random(1);
  const Tensor packed = random_words({8}, random);
  const Tensor signs(DType::f16, {128});
  ASSERT_EQ(samebits_exl3_unpack_signs(packed.view().data, 8, signs.view().data), SAMEBITS_OK);
  EXPECT_EQ(bytes_of(signs), bytes_of(exl3_unpack_signs(packed)));

  signs.as<F16>()[127] = narrow<F16>(12.0F);
  std::int32_t exponent = 0;
  ASSERT_EQ(samebits_exl3_input_exponent(signs.view().data, 128, &exponent), SAMEBITS_OK);
  EXPECT_EQ(exponent, -4);

  const Tensor narrow_trellis = random_words({8, 8, 48}, random);
  const Tensor wide_trellis = random_words({8, 8, 64}, random);
  const Exl3Layer one{narrow_trellis, signs, signs, Exl3Codebook::mcg};
  const Exl3Layer other{wide_trellis, signs, signs, Exl3Codebook::mcg, signs.view()};
  const std::vector<Exl3Expert> list{{one, other, one}, {other, one, one}};
  auto config = initialised<samebits_exl3_experts_config>();
  CWriter writer;
  writer.write(config.experts, list);
  samebits_exl3_experts* experts = nullptr;
  ASSERT_EQ(samebits_exl3_experts_create(&config, &experts), SAMEBITS_OK) << samebits_last_error();
  const Exl3Experts expected(list, Device::cpu());
  EXPECT_EQ(bytes_of(experts->views.trellises), bytes_of(expected.views().trellises));
  EXPECT_EQ(bytes_of(experts->views.table), bytes_of(expected.views().table));
  EXPECT_EQ(bytes_of(experts->views.bias.value()), bytes_of(expected.views().bias.value()));
  samebits_exl3_experts_destroy(experts);
}

}  // namespace
}  // namespace samebits::testing
