// Loading tables, and dispatch's use of them.
#include "samebits/tuning.hpp"

#include <atomic>
#include <cstdlib>
#include <thread>

#include "core/dispatch.hpp"
#include "core/has_cuda.hpp"
#include "core/text_file.hpp"
#include "support/scratch_folder.hpp"
#include "support/tensors.hpp"

namespace samebits {
namespace {

template <bool Chooses>
struct Toy {
  std::int64_t rows;
  std::int64_t width;
};

}  // namespace

template <bool Chooses>
struct OpTraits<Toy<Chooses>> {
  static TuningKey key(const Toy<Chooses>& op) { return {"toy", op.rows, {{{"width", op.width}}}}; }
  static std::string_view choose(const Toy<Chooses>& /*op*/) requires Chooses { return "chosen"; }
  static std::span<const Variant<Toy<Chooses>>> kernels() {
    using Op = Toy<Chooses>;
    static constexpr Variant<Op> kVariants[] = {
        {"plain"},
        {"even", nullptr, [](const Op& op) { return op.rows % 2 == 0; }},
        only_in<Op>(Sets::hopper, {"chosen"}),
        only_in<Op>(Sets::portable, {"spare"})};
    return kVariants;
  }
};

namespace testing {
namespace {

template <bool Chooses>
std::string_view variant_for(std::int64_t rows, std::int64_t width, KernelSet set = KernelSet::hopper) {
  return detail::default_variant(Toy<Chooses>{rows, width}, set);
}

class Tuning : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!kHasCuda) GTEST_SKIP() << "this build dispatches no kernels";
  }
  void TearDown() override { unload_tuning_table(); }

  [[nodiscard]] std::filesystem::path table(const std::string& entries) const {
    const std::filesystem::path file = folder / "table.txt";
    write_text_file(file, "samebits-tuning 1\ncard Test card\n" + entries);
    return file;
  }

  ScratchFolder folder;
};

TEST_F(Tuning, WhatTheTableDoesNotCoverFallsToChoose) {
  load_tuning_table(table("toy width=8 rows=4 even\ntoy width=8 rows=8 gone\ntoy width=8 rows=16 plain\n"));
  EXPECT_EQ(variant_for<true>(2, 8), "even");
  EXPECT_EQ(variant_for<true>(9, 8), "plain");
  EXPECT_EQ(variant_for<true>(3, 8), "chosen") << "its variant cannot take the call";
  EXPECT_EQ(variant_for<true>(6, 8), "chosen") << "its variant does not exist";
  EXPECT_EQ(variant_for<true>(18, 8), "chosen");
  EXPECT_EQ(variant_for<true>(2, 9), "chosen");
}

TEST_F(Tuning, WithoutChooseItFallsToTheNearestShape) {
  EXPECT_EQ(variant_for<false>(2, 8), "");
  load_tuning_table(table("toy width=8 rows=4 even\ntoy width=64 rows=4 plain\n"));
  EXPECT_EQ(variant_for<false>(100, 9), "even");
  EXPECT_EQ(variant_for<false>(3, 8), "plain");
}

TEST_F(Tuning, AVariantOfTheOtherKernelSetIsPassedOver) {
  load_tuning_table(table("toy width=8 rows=4 spare\n"));
  EXPECT_EQ(variant_for<true>(2, 8), "chosen");
  EXPECT_EQ(variant_for<true>(2, 8, KernelSet::portable), "spare");
  EXPECT_EQ(variant_for<true>(2, 9, KernelSet::portable), "spare") << "choose() names Hopper's";
}

TEST_F(Tuning, ARefusedFileChangesNothing) {
  load_tuning_table(table("toy width=8 rows=4 plain\n"));
  EXPECT_TRUE(refuses([&] { load_tuning_table(table("toy\n")); }, "table.txt, line 3"));
  EXPECT_TRUE(refuses([&] { load_tuning_table(folder / "absent"); }, "absent: No such file"));
  EXPECT_TRUE(refuses([&] { load_tuning_table(folder / "."); }, "not a regular file"));
  EXPECT_EQ(tuning_table_card(), "Test card");
  EXPECT_EQ(variant_for<true>(1, 8), "plain");
}

TEST_F(Tuning, TheBuiltInTableIsTheRepositorys) {
  unload_tuning_table();
  const std::string file = "src/core/tuning_h100.txt";
  EXPECT_EQ(active_tuning_table(KernelSet::hopper).text(),
            TuningTable::parse(read_text_file(file), file).text());
}

TEST_F(Tuning, TablesMayChangeWhileOtherThreadsDispatch) {
  const std::filesystem::path file = table("toy width=8 rows=4 plain\n");
  std::atomic<bool> done = false;
  std::thread reader([&] {
    while (!done) {
      const std::string_view name = variant_for<true>(1, 8);
      ASSERT_TRUE(name == "plain" || name == "chosen") << name;
    }
  });
  for (int i = 0; i < 20; ++i) {
    load_tuning_table(file);
    unload_tuning_table();
  }
  done = true;
  reader.join();
}

// The variable is read once, so each attempt needs a new process.
TEST_F(Tuning, TheEnvironmentNamesATable) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto print_card = [&](const std::string& entries) {
    setenv("SAMEBITS_TUNING_TABLE", table(entries).c_str(), 1);
    try {
      std::cerr << tuning_table_card();
    } catch (const InvalidArgument& error) {
      std::cerr << error.what();
    }
    std::filesystem::remove_all(folder / "");
    std::_Exit(0);
  };
  EXPECT_EXIT(print_card(""), ::testing::ExitedWithCode(0), "Test card");
  EXPECT_EXIT(print_card("toy\n"), ::testing::ExitedWithCode(0), "SAMEBITS_TUNING_TABLE: .*line 3");
}

}  // namespace
}  // namespace testing
}  // namespace samebits
