#include <gtest/gtest.h>

#include "../../fuzz/targets.hpp"
#include "core/text_file.hpp"

namespace samebits::testing {
namespace {

// A target throws if a parser fails in any other way than by refusing.
TEST(FuzzSeeds, AreAcceptedWholeAndRefusedWhenCutShort) {
  constexpr std::size_t kStep = 13;
  for (const fuzz::Target& target : fuzz::kTargets) {
    int refused = 0;
    for (const auto& file :
         std::filesystem::directory_iterator("fuzz/seeds" / std::filesystem::path(target.name))) {
      const std::string seed = read_text_file(file);
      EXPECT_TRUE(fuzz::accepts(target, seed)) << file;
      for (std::size_t size = 0; size < seed.size(); size += kStep)
        refused += fuzz::accepts(target, seed.substr(0, size)) ? 0 : 1;
    }
    EXPECT_GT(refused, 3) << target.name;
  }
}

}  // namespace
}  // namespace samebits::testing
