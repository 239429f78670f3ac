#include "engine/sha256.hpp"

#include <gtest/gtest.h>

#include <random>
#include <string_view>
#include <vector>

#include "engine/sha256_lanes.hpp"

namespace samebits::testing {
namespace {

std::vector<std::byte> random_bytes(std::size_t count) {
  std::mt19937 random(0);
  std::vector<std::byte> bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

TEST(Sha256, GoesOnAfterADigest) {
  Sha256 hash;
  hash.add(std::as_bytes(std::span(std::string_view("a"))));
  EXPECT_EQ(hash.digest(), "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb");
  hash.add(std::as_bytes(std::span(std::string_view("bc"))));
  EXPECT_EQ(hash.digest(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

class Sha256Lanes : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_sha256_lanes()) GTEST_SKIP() << "this CPU has no AVX-512";
  }
};

TEST_F(Sha256Lanes, GiveEachMessageItsOwnDigest) {
  const std::vector<std::byte> bytes = random_bytes(4096);
  std::mt19937 random(1);
  for (std::size_t count = 1; count < 42; ++count) {
    std::vector<Sha256> together(count);
    std::vector<Sha256> alone(count);
    for (const std::size_t least : {640, 0, 64, 1000}) {
      std::vector<Sha256::Addition> additions(count);
      for (std::size_t i = 0; i < count; ++i) {
        const std::size_t first = random() % 2000;
        additions[i] = {&together[i], std::span(bytes).subspan(first, least + random() % 3 * 50)};
        alone[i].add(additions[i].bytes);
      }
      Sha256::add_each(additions);
      for (std::size_t i = 0; i < count; ++i)
        ASSERT_EQ(together[i].digest(), alone[i].digest()) << i << " of " << count;
    }
  }
}

TEST_F(Sha256Lanes, CountBitsPast2To32) {
  const std::vector<std::byte> bytes = random_bytes(1'000'000);
  std::vector<Sha256> together(kSha256Lanes);
  Sha256 alone;
  for (int i = 0; i < 536; ++i) {
    together[0].add(bytes);
    alone.add(bytes);
  }
  std::vector<Sha256::Addition> additions(together.size());
  for (std::size_t i = 0; i < together.size(); ++i) additions[i] = {&together[i], bytes};
  Sha256::add_each(additions);
  alone.add(bytes);
  EXPECT_EQ(together[0].digest(), alone.digest());
}

}  // namespace
}  // namespace samebits::testing
