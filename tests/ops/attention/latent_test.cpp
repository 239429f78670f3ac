#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "samebits/attention.hpp"
#include "samebits/latent_attention.hpp"
#include "samebits/rope.hpp"
#include "samebits/token_indexer.hpp"
#include "support/on_device.hpp"

namespace samebits::testing {
namespace {

using enum DType;
using Bytes = std::vector<std::uint8_t>;

class Latents : public OnDevice {
 protected:
  // From `first`, in steps of `step`.
  static Tensor counting(const Dims& shape, std::int32_t first = 0, std::int32_t step = 1) {
    const Tensor values(i32, shape);
    for (std::int32_t i = 0; i < values.view().elements(); ++i)
      values.as<std::int32_t>()[i] = first + i * step;
    return there(values);
  }

  // One request, whose pages are in order.
  struct Places {
    Places(std::int32_t first, std::int64_t rows, std::int32_t page_count)
        : positions(counting({rows}, first)),
          requests(counting({rows}, 0, 0)),
          kv_indptr(counting({2}, 0, page_count)),
          pages(counting({page_count})) {}
    [[nodiscard]] RowPlaces rows(std::int64_t first, std::int64_t count) const {
      return {positions.view().slice(0, first, count), requests.view().slice(0, first, count), kv_indptr,
              pages};
    }

    Tensor positions, requests, kv_indptr, pages;
  };

  // A latent of ones has the norm's weights for its values.
  static Bytes stored(std::vector<float> values, std::int64_t width) {
    values.resize(kLatentSize);
    const Tensor cache = poisoned(u8, {1, 1, width}, device());
    const Dims q{1, 1, kLatentRotarySize};
    run_now(LatentCacheWrite{there(from_values(bf16, {1, kLatentRowSize}, std::vector(kLatentRowSize, 1.0F))),
                             there(from_values(f32, {kLatentSize}, values)), poisoned(bf16, q, device()),
                             counting({1}), there(make_rope_table({1, kLatentRotarySize})), counting({1}),
                             cache, Tensor(bf16, q, device())});
    const Tensor host = Tensor::copy_of(cache, Device::cpu());
    return {host.as<std::uint8_t>(), host.as<std::uint8_t>() + width};
  }
};
INSTANTIATE_TEST_SUITE_P(CpuAndGpu, Latents, ::testing::Bool());

Bytes part(const Bytes& bytes, int first, int count) {
  return {bytes.begin() + first, bytes.begin() + first + count};
}

float f32_at(const Bytes& bytes, int offset) {
  float value = 0;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

TEST_P(Latents, AnFp8RowHasThePublishedBytes) {
  std::vector<float> values(129);
  values[0] = 448;
  values[1] = -17;  // A tie, which goes to 16.
  values[128] = 450;
  const Bytes row = stored(values, kFp8LatentBytes);
  EXPECT_EQ(part(row, 0, 3), (Bytes{0x7E, 0xD8, 0}));
  EXPECT_EQ(row[128], 0x76);  // 224
  EXPECT_EQ((std::array{f32_at(row, 512), f32_at(row, 516), f32_at(row, 520)}),
            (std::array{1.0F, 2.0F, 0x1p-13F}));
  EXPECT_EQ(part(row, 528, 2), (Bytes{0x80, 0x3F}));
}

TEST_P(Latents, AnNvfp4RowHasThePublishedBytes) {
  std::vector<float> values{2 * 6 * 448};
  values.resize(16);
  // With a step of 2, these are 6 and then the seven ties.
  values.insert(values.end(), {12, 0.5, -1.5, 2.5, 3.5, -5, 7, 10});
  const Bytes row = stored(values, kNvfp4LatentBytes);
  EXPECT_EQ(row[0], 0x07);
  EXPECT_EQ(part(row, 8, 4), (Bytes{0x07, 0x2A, 0xC4, 0x66}));
  EXPECT_EQ(part(row, 256, 3), (Bytes{0x7E, 0x38, 0}));
  EXPECT_EQ((std::array{f32_at(row, 288), f32_at(row, 292), f32_at(row, 296), f32_at(row, 300)}),
            (std::array{0.0F, 2.0F, 0.0F, 0.0F}));
  EXPECT_EQ(part(row, 304, 2), (Bytes{0x80, 0x3F}));
}

TEST_P(Latents, AListOfAllTokensAndAnOutputInPlaceKeepTheBits) {
  constexpr std::int64_t kTokens = 1100;
  const Tensor cache = there(random_tensor(bf16, {11, 100, kLatentRowSize}, 1));
  const Tensor q = there(random_tensor(bf16, {1, 20, kLatentRowSize}, 2));
  const Tensor dense(bf16, {1, 20, kLatentSize}, device());
  const Places places(kTokens - 1, 1, 11);
  const Tensor tokens = counting({1, kTokens + 5});
  LatentAttention op{q, cache, places.rows(0, 1), dense, 2000, 0.1F};
  run_now(op);
  op.tokens = tokens;
  op.out = q.view().slice(2, 0, kLatentSize);
  run_now(op);
  EXPECT_TRUE(same_bits(op.out, dense));
}

TEST_P(Latents, AKeyPlantedAmong350000TokensIsSelectedAndRetrieved) {
  constexpr std::int32_t kPages = 5469;
  constexpr std::int32_t kPlanted = 1234 * 64 + 56;
  constexpr std::int64_t kRows = 2;
  constexpr std::int64_t kChosen = 2048;
  // Every page of the context is page 0, but for one.
  Places places(350000 - kRows, kRows, kPages);
  const Tensor pages(i32, {kPages});
  fill_bytes(pages, 0);
  pages.as<std::int32_t>()[kPlanted / 64] = 1;
  places.pages = there(pages);

  const Tensor keys = random_tensor(bf16, {2, 64, kTokenKeySize}, 1);
  const Tensor latents = random_tensor(bf16, {2, 64, kLatentRowSize}, 2);
  const auto asking_for = [&](const TensorView& cache, std::int64_t heads) {
    const Tensor q(bf16, {kRows * heads, 1, cache.shape[2]});
    for (std::int64_t head = 0; head < kRows * heads; ++head)
      copy(cache.slice(0, 1, 1).slice(1, kPlanted % 64, 1), q.view().slice(0, head, 1));
    return there(q.view().reshape({kRows, heads, cache.shape[2]}));
  };
  const Tensor index_q = asking_for(keys, 8);
  const Tensor q = asking_for(latents, 1);
  const Tensor weights = there(from_values(f32, {kRows, 8}, std::vector(kRows * 8, 1.0F)));

  const auto attend = [&](std::int64_t chunk) {
    const Tensor tokens(i32, {kRows, kChosen}, device());
    Tensor out(f32, {kRows, 1, kLatentSize}, device());
    for (std::int64_t first = 0; first < kRows; first += chunk) {
      const auto own = [&](const TensorView& rows) { return rows.slice(0, first, chunk); };
      run_now(TokenSelect{own(index_q), own(weights), there(keys), places.rows(first, chunk), own(tokens),
                          350000});
      run_now(LatentAttention{own(q), there(latents), places.rows(first, chunk), own(out), 350000, 0.1F,
                              own(tokens)});
    }
    EXPECT_EQ(std::ranges::count(values_of(tokens), kPlanted), kRows);
    return out;
  };
  const Tensor whole = attend(kRows);
  EXPECT_LT(relative_error(values_of(whole), values_of(q.view().slice(2, 0, kLatentSize))), 1e-5);
  EXPECT_TRUE(same_bits(attend(1), whole));
}

TEST(LatentOps, RefuseByName) {
  const Tensor q(bf16, {1, 2, kLatentRowSize});
  const Tensor cache(bf16, {1, 16, kLatentRowSize});
  const Tensor indices(i32, {2});
  const TensorView one = indices.view().slice(0, 0, 1);
  const Tensor out(f32, {1, 2, kLatentSize});
  const LatentAttention good{q, cache, {one, one, indices, one}, out, 16, 0.1F};
  const auto changed = [&](const auto& change) {
    return [=] {
      LatentAttention op = good;
      change(op);
      plan(op);
    };
  };
  const Tensor bytes(u8, {1, 16, 640});
  const Tensor halves(f16, cache.view().shape);
  EXPECT_TRUE(
      refuses(changed([&](auto& op) { op.cache = bytes; }), "656 bytes for FP8 or 432 for NVFP4, not 640"));
  EXPECT_TRUE(refuses(changed([&](auto& op) { op.cache = halves; }), "cache must be bf16 or u8"));
  EXPECT_TRUE(refuses(changed([](auto& op) { op.scale = 0; }), "scale must be"));
  EXPECT_TRUE(
      refuses(changed([](auto& op) { op.out = op.q.slice(2, 64, kLatentSize); }), "must not overlap"));

  const Tensor heads(bf16, {1, 1, 64});
  const Tensor without_scales(u8, {1, 16, 1, 64});
  EXPECT_TRUE(refuses(
      [&] {
        plan(CacheWrite{heads, heads, one, without_scales, without_scales});
      },
      "in FP8 its last axis 8 more"));
}

}  // namespace
}  // namespace samebits::testing
