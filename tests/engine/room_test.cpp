// The memory that weights and caches take on several ranks.
#include <gtest/gtest.h>

#include "bench/model_cases.hpp"
#include "bench/ranks.hpp"
#include "engine/cache_size.hpp"
#include "engine/weight_room.hpp"
#include "models/architecture.hpp"
#include "samebits/error.hpp"
#include "support/models.hpp"

namespace samebits::testing {
namespace {

class Room : public ::testing::Test {
 protected:
  static ModelShape shape() {
    ModelShape config = tiny_latent(bench::glm_5_cut().config);
    config.layers = 8;
    config.heads = 4;
    config.mixture.experts = 32;
    return config;
  }

  [[nodiscard]] std::size_t bytes_on(int ranks) const { return weight_bytes(config_, tensors_, {}, ranks); }

  [[nodiscard]] std::string refusal(int ranks, std::size_t free_bytes) const try {
    const Ranks own({.size = ranks}, {});
    require_room(config_, tensors_, {.ranks = &own}, free_bytes);
    return "";
  } catch (const DeviceError& error) {
    return error.what();
  }

  const bench::RandomCheckpoint checkpoint_{shape(), bench::WeightFormat::mixed_and_fp8, 0};
  const ModelConfig config_ = read_model_config(shape().config());
  const StoredTensors tensors_ = stored_in(checkpoint_.tensors());
};

TEST_F(Room, ADryLoadCountsWhatARealOnePlaces) {
  for (const int ranks : {1, 3}) {
    const Ranks own({.size = ranks}, {});
    EXPECT_EQ(bytes_on(ranks), Decoder(config_, tensors_, {.ranks = &own}).weight_bytes()) << ranks;
  }
  EXPECT_LT(bytes_on(4), bytes_on(1) / 2);
}

TEST_F(Room, WeightsThatDoNotFitAreRefusedWithTheFewestRanksThatWould) {
  EXPECT_EQ(refusal(2, bytes_on(2)), "");
  const std::size_t for_four = bytes_on(4) + bytes_on(4) / 16;
  EXPECT_EQ(
      refusal(1, for_four),
      fmt::format(
          "out of memory: the weights take {:.1f} MB, but cpu has {:.1f} MB free. 4 ranks would hold them",
          static_cast<double>(bytes_on(1)) / 1e6, static_cast<double>(for_four) / 1e6));
  EXPECT_TRUE(refusal(2, for_four).ends_with(". 4 ranks would hold them"));
  EXPECT_TRUE(refusal(2, 1000).ends_with(". More ranks would not do"));
}

TEST_F(Room, ADividedCacheTakesLessOfEachRank) {
  const auto bytes_per_token = [&](int ranks) {
    const Model model =
        bench::model_of(shape(), checkpoint_.tensors(), {.ranks = bench::stand_in(ranks, {})});
    const auto bytes_for = [&](std::int64_t tokens) {
      return Engine(model, {.cache_tokens = tokens, .divide_cache = true}).stats().cache_bytes;
    };
    return (bytes_for(2048) - bytes_for(1024)) / 1024;
  };
  // RoPE's table and the indexers' keys stay whole, and so do the rows of one more layer.
  constexpr int kRest = 256 + 8 * 256;
  EXPECT_EQ(bytes_per_token(1), kRest + 8 * 1152);
  EXPECT_EQ(bytes_per_token(2), kRest + 8 * 1152 / 2 + 1152);
  EXPECT_EQ(bytes_per_token(8), kRest + 8 * 1152 / 8 + 1152);
}

TEST(DividingTheCache, TakesAPageFromTheWantedRankUntilThatHasNone) {
  PagePool pool(1, 3);
  pool.grow(8);
  const Page kept = pool.take(2);
  EXPECT_EQ(kept % 3, 2);
  pool.publish(kept, "prefix");
  pool.release(kept);
  EXPECT_EQ(pool.take(2), 7 - kept);  // Its other page, which is blank.
  EXPECT_EQ(pool.take(2), kept);
  EXPECT_FALSE(pool.find("prefix"));
  EXPECT_EQ(pool.take(0) % 3, 0);
  EXPECT_EQ(pool.take(2) % 3, 1);  // The rank with most.
  EXPECT_EQ(pool.available(), 4);
}

TEST(DividingTheCache, IsOnlyForOneThatWouldBeTooSmall) {
  constexpr CacheSize::Costs kWhole{.page_bytes = 100};
  constexpr CacheSize::Costs kDivided{.page_bytes = 40};
  EXPECT_FALSE(CacheSize::should_divide({}, 640, 1000, kWhole, kDivided));
  EXPECT_TRUE(CacheSize::should_divide({}, 641, 1000, kWhole, kDivided));
  EXPECT_FALSE(CacheSize::should_divide({}, 641, 1000, kWhole, kWhole));
  EXPECT_FALSE(CacheSize::should_divide({.cache_tokens = 640}, 9000, 1000, kWhole, kDivided));
  EXPECT_TRUE(CacheSize::should_divide({.cache_tokens = 641}, 64, 1000, kWhole, kDivided));
}

}  // namespace
}  // namespace samebits::testing
