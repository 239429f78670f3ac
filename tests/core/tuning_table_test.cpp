#include "core/tuning_table.hpp"

#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

// Version 1, which every release must go on reading.
constexpr std::string_view kTable = R"(samebits-tuning 1
card Some Card 80GB

gemm n=512 k=1024 rows=1 one
gemm n=512 k=1024 rows=16 few
gemm n=512 k=1024 rows=256 many
gemm n=8192 k=1024 rows=256 wide

later_op rows=4 plain
)";

TuningKey key(std::int64_t rows, std::int64_t n = 512) { return {"gemm", rows, {{{"n", n}, {"k", 1024}}}}; }
bool any(std::string_view /*variant*/) { return true; }

TEST(TuningTable, AnEntryCoversTheRowsFromThePreviousOneUpToItsOwn) {
  const TuningTable table = TuningTable::parse(kTable, "t");
  EXPECT_EQ(table.card(), "Some Card 80GB");
  EXPECT_EQ(table.find(key(1), any), "one");
  EXPECT_EQ(table.find(key(2), any), "few");
  EXPECT_EQ(table.find(key(16), any), "few");
  EXPECT_EQ(table.find(key(17), any), "many");
  EXPECT_EQ(table.find(key(257), any), "");
  EXPECT_EQ(table.find(key(1, 513), any), "");
  EXPECT_EQ(table.find({"other", 1}, any), "");
  EXPECT_EQ(table.find({"later_op", 1}, any), "plain");
}

TEST(TuningTable, AShapeWithOtherNamesIsAnotherShape) {
  const TuningTable table = TuningTable::parse(kTable, "t");
  for (const TuningKey& changed :
       {TuningKey{"gemm", 1, {{{"n", 512}, {"depth", 1024}}}}, TuningKey{"gemm", 1, {{{"n", 512}}}},
        TuningKey{"gemm", 1, {{{"n", 512}, {"k", 1024}, {"bits", 4}}}}}) {
    EXPECT_EQ(table.find(changed, any), "");
    EXPECT_EQ(table.find_nearest(changed, any), "");
  }
}

TEST(TuningTable, TheNearestShapeIsNearestInRatio) {
  const TuningTable table = TuningTable::parse(kTable, "t");
  EXPECT_EQ(table.find_nearest(key(4, 2000), any), "few");
  EXPECT_EQ(table.find_nearest(key(4, 2100), any), "wide");
  EXPECT_EQ(table.find_nearest(key(100000), any), "many");
  EXPECT_EQ(table.find_nearest(key(4), [](std::string_view name) { return name != "few"; }), "wide");
}

TEST(TuningTable, WritesWhatItReads) {
  TuningTable table = TuningTable::parse(kTable, "t");
  EXPECT_EQ(table.text(), kTable);
  EXPECT_FALSE(table.set(key(16), "new"));
  std::string expected(kTable);
  EXPECT_EQ(table.text(), expected.replace(expected.find("few"), 3, "new"));
}

TEST(TuningTable, TakesFromAnotherOnlyWholeShapesThatItLacks) {
  TuningTable table("mine");
  table.set(key(64), "own");
  table.fill_from(TuningTable::parse(kTable, "t"));
  EXPECT_EQ(table.find(key(1), any), "own");
  EXPECT_EQ(table.find(key(65), any), "");
  EXPECT_EQ(table.find(key(1, 8192), any), "wide");
}

TEST(TuningTable, ReadsAnEditedFile) {
  const TuningTable table = TuningTable::parse(
      "\xEF\xBB\xBF# Mine\r\nsamebits-tuning 1\r\n card  A  B \r\n\r\ngemm n=512 k=1024 rows=9 late\r\n"
      "gemm\tn=512  k=1024 rows=3 early",
      "t");
  EXPECT_EQ(table.card(), "A  B");
  EXPECT_EQ(table.find(key(3), any), "early");
  EXPECT_EQ(table.find(key(4), any), "late");
}

TEST(TuningTable, RefusalsNameTheLine) {
  const std::string start = "samebits-tuning 1\ncard C\n";
  const std::pair<std::string, std::string> cases[] = {
      {"", "line 1: the file ends before its 'samebits-tuning' line"},
      {"case,us\n", "line 1: this is not a tuning table"},
      {"\nsamebits-tuning 2\n", "line 2: the table has version 2"},
      {"samebits-tuning 1\n", "line 2: the file ends before its 'card' line"},
      {"samebits-tuning 1\nop rows=1 v\n", "line 2: expected 'card NAME'"},
      {start + "op n=1 v\n", "line 3: expected 'OP"},
      {start + "op n=1 rows=1\n", "line 3: expected 'OP"},
      {start + "op n rows=1 v\n", "line 3: expected NAME=NUMBER, not 'n'"},
      {start + "op n=-1 rows=1 v\n", "line 3: '-1' is not a whole number"},
      {start + "op n=1k rows=1 v\n", "line 3: '1k' is not"},
      {start + "op rows=99999999999999999999 v\n", "line 3: '99999999999999999999' is not"},
      {std::string("\xFF\xFEs\0a\0", 6), "line 1: it has a control character; save the file as UTF-8"},
      {start + "op rows=1\v2 v\n", "line 3: it has a control character"},
      {start + "op rows=1 v\r\r\n", "line 3: it has a control character"},
      {start + "op rows=0 v\n", "line 3: rows must be at least 1"},
      {start + "op a=1 b=1 c=1 d=1 e=1 f=1 g=1 rows=1 v\n", "line 3: a shape has at most 6 sizes"},
      {start + "op rows=1 v\nop rows=1 w\n", "line 4: an earlier line has the same"}};
  for (const auto& one : cases)
    EXPECT_TRUE(refuses([&] { TuningTable::parse(one.first, "my.txt"); }, "my.txt, " + one.second));
}

}  // namespace
}  // namespace samebits::testing
