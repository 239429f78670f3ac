#include "samebits/ngram.hpp"

#include <cstring>

#include "samebits/embedding.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

using enum DType;

constexpr std::int32_t kEos = 9;
constexpr std::int64_t kWidth = 10;

// Its heads fill a table of 60 rows.
NgramScheme small_scheme() { return {{3, 1001, 77777}, {0, 11, 24, 41}, {11, 13, 17, 19}, kEos}; }

Tensor contexts_of(const std::vector<std::int32_t>& tokens) {
  return Tensor::copy_of(from_integers(tokens).view().reshape({std::ssize(tokens) / 3, 3}), Device::cpu());
}

Tensor hashed(const TensorView& contexts) {
  Tensor rows = poisoned(i32, {contexts.shape[0], 4});
  run(NgramHash{contexts, rows, small_scheme()});
  return rows;
}

std::vector<double> rows_of(const std::vector<std::int32_t>& context) {
  return values_of(hashed(contexts_of(context)));
}

TEST(NgramHash, FollowsTheFormula) {
  constexpr int kTwo = 5 * 3 ^ 2 * 1001;
  constexpr int kThree = kTwo ^ 4 * 77777;
  EXPECT_EQ(rows_of({5, 2, 4}),
            (std::vector<double>{kTwo % 11, 11 + kTwo % 13, 24 + kThree % 17, 41 + kThree % 19}));
}

TEST(NgramHash, ForgetsWhatLiesBeforeAnEnd) {
  EXPECT_EQ(rows_of({5, kEos, 4}), rows_of({5, kEos, kEos}));
  EXPECT_EQ(rows_of({5, -1, -1}), rows_of({5, kEos, kEos}));
  EXPECT_EQ(rows_of({5, 2, -1}), rows_of({5, 2, kEos}));
  EXPECT_NE(rows_of({kEos, 2, 4}), rows_of({kEos, kEos, kEos}));
  EXPECT_EQ(rows_of({-1, -1, -1}), std::vector<double>(4, -1));
}

// Enough of them for several threads, with padding among them.
Tensor many_contexts() {
  std::vector<std::int32_t> tokens(3000);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = static_cast<std::int32_t>(contract::random_bits(1, i) % 30) - 1;
  }
  return contexts_of(tokens);
}

void expect_rows_of(const NgramTable& table, const TensorView& whole) {
  const Tensor contexts = many_contexts();
  const std::int64_t rows = contexts.view().shape[0];
  for (const DType dtype : kFloatDTypes) {
    const Tensor expected(dtype, {rows, 4, kWidth});
    run(Embedding{hashed(contexts), whole, expected});
    const Tensor got = poisoned(dtype, {rows, table.columns() + 3});
    table.look_up(contexts, got.view().slice(1, 0, table.columns()));
    EXPECT_TRUE(
        same_bits(got.view().slice(1, 0, table.columns()), expected.view().reshape({rows, 4 * kWidth})));
  }
}

TEST(NgramTable, GathersFromUnevenShardsAtAnyAddress) {
  for (const DType dtype : kFloatDTypes) {
    const Tensor whole = random_tensor(dtype, {60, kWidth}, 1);
    std::vector<std::vector<std::byte>> files;
    std::vector<TensorView> shards;
    std::int64_t first = 0;
    for (const std::int64_t rows : {7, 0, 1, 52}) {
      const TensorView part = whole.view().slice(0, first, rows);
      std::byte* start = files.emplace_back(part.span_bytes() + 1).data() + 1;
      std::memcpy(start, part.data, part.span_bytes());
      shards.push_back(TensorView::packed(start, dtype, part.shape));
      first += rows;
    }
    expect_rows_of(NgramTable(small_scheme(), shards), whole);
  }
}

TEST(NgramTable, ScalesFp8Rows) {
  const Tensor codes = random_tensor(e4m3, {60, kWidth}, 1, 100);
  const Tensor scale = from_values(f32, {1}, {0.0123F});
  std::vector<float> values;
  for (const double code : values_of(codes)) values.push_back(static_cast<float>(code) * 0.0123F);
  expect_rows_of(NgramTable(small_scheme(), {codes}, scale), from_values(f32, {60, kWidth}, values));
}

TEST(NgramTable, RefusesSchemesThatCouldLeaveIt) {
  const Tensor shard(bf16, {60, kWidth});
  const auto refuses_after = [&](void (*change)(NgramScheme&), const std::string& words) {
    NgramScheme scheme = small_scheme();
    change(scheme);
    return refuses([&] { const NgramTable table(scheme, {shard}); }, words);
  };
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { ++s.sizes[3]; }, "head 3 has 20 rows from row 41"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.sizes[1] = INT64_MAX; }, "within the first 60"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.offsets[1] = INT64_MAX; }, "within the first 60"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.offsets[0] = INT64_MIN; }, "within the first 60"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.sizes[2] = 0; }, "head 2 has size 0"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.offsets.pop_back(); }, "3 offsets for 4 sizes"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.multipliers.resize(1); }, "2 to 8 multipliers, not 1"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.multipliers.resize(4); }, "each of the 3 n-gram lengths"));
  EXPECT_TRUE(refuses_after([](NgramScheme& s) { s.eos_token = -1; }, "eos_token must not be negative"));
}

TEST(NgramTable, RefusesBadShardsAndCalls) {
  const Tensor shard(bf16, {60, kWidth});
  const auto refuses_shards = [&](const std::vector<TensorView>& shards, const std::string& words) {
    return refuses([&] { const NgramTable table(small_scheme(), shards); }, words);
  };
  EXPECT_TRUE(refuses_shards({}, "no shards"));
  EXPECT_TRUE(refuses_shards({shard, Tensor(bf16, {2, 4})}, "shard 1 must have shape [2, 10]"));
  EXPECT_TRUE(refuses_shards({shard, Tensor(f16, {2, kWidth})}, "shard 1 must be bf16"));
  EXPECT_TRUE(refuses_shards({Tensor(e4m3, {60, kWidth})}, "need a scale"));
  const NgramTable table(small_scheme(), {shard});
  EXPECT_TRUE(refuses(
      [&] {
        table.look_up(contexts_of({1, 2, 3}), Tensor(bf16, {1, 39}));
      },
      "out must have shape [1, 40]"));
  EXPECT_TRUE(refuses([&] { NgramScheme::read(shard, shard, shard, 0); }, "multipliers must be i64"));
}

TEST(NgramGate, TakesKeyAndValueFromOneBuffer) {
  const Tensor projected = random_tensor(bf16, {5, 3 * kWidth}, 1);
  const TensorView key = projected.view().slice(1, 0, 2 * kWidth);
  const Dims shape{5, 2, kWidth};
  const TensorView value = projected.view().slice(1, 2 * kWidth, kWidth);
  const Tensor weight = random_tensor(f32, {2, kWidth}, 2);
  const auto result_of = [&](const TensorView& keys, const TensorView& values) {
    Tensor out = poisoned(f32, shape);
    run(NgramGate{keys.reshape(shape), values, random_tensor(f32, shape, 3), weight, weight, weight, out});
    return out;
  };
  EXPECT_TRUE(same_bits(result_of(key, value), result_of(converted(key, f32), converted(value, f32))));
}

TEST(NgramGate, RefusesBadArguments) {
  const auto refuses_call = [](const Dims& shape, DType dtype, bool in_place, const std::string& words) {
    const Tensor key(bf16, shape);
    const Tensor value(bf16, {shape[0], shape[2]});
    const Tensor weight(f32, {shape[1], shape[2]});
    const Tensor streams(dtype, shape);
    const Tensor out(f32, shape);
    return refuses(
        [&] {
          run(NgramGate{key, value, streams, weight, weight, weight, in_place ? streams : out});
        },
        words);
  };
  EXPECT_TRUE(refuses_call({1, 2, 8200}, f32, false, "past the limit of 8192"));
  EXPECT_TRUE(refuses_call({1, 2, 8}, bf16, false, "streams must be f32"));
  EXPECT_TRUE(refuses_call({1, 2, 8}, f32, true, "streams must not overlap out"));
}

}  // namespace
}  // namespace samebits::testing
