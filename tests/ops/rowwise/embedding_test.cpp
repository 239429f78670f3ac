#include "reference/embedding.hpp"

#include <fmt/core.h>

#include "samebits/embedding.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {
namespace {

TEST(Embedding, EqualsReferenceRoundedOnce) {
  const std::vector<std::int32_t> ids{9, 0, 4, 4};
  for (const DType dtype : kFloatDTypes) {
    const Tensor buffer = random_tensor(dtype, {10, 40}, 1);
    const TensorView table = buffer.view().slice(1, 1, 37);
    const std::vector<double> expected = reference::embedding(ids, values_of(table), 37);
    for (const DType out_type : kFloatDTypes) {
      const Tensor out = poisoned(out_type, {2, 2, 37});
      run(Embedding{from_integers(ids).view().reshape({2, 2}), table, out});
      EXPECT_TRUE(same_bits(out, from_values(out_type, {2, 2, 37}, {expected.begin(), expected.end()})));
    }
  }
}

TEST(Embedding, GivesZerosForPaddingAndNanPastTheTable) {
  const Tensor out = poisoned(DType::f32, {3, 2});
  run(Embedding{from_integers({-1, 1, 0}), from_values(DType::bf16, {1, 2}, {3, 4}), out});
  EXPECT_TRUE(same_bits(out, from_values(DType::f32, {3, 2}, {0, 0, kNan, kNan, 3, 4})));
}

TEST(Embedding, TakesNoIdsAndRefusesBadArguments) {
  const Tensor table(DType::f32, {2, 4});
  EXPECT_NO_THROW(run(Embedding{from_integers({}), table, Tensor(DType::f32, {0, 4})}));
  EXPECT_TRUE(refuses([&] { run(Embedding{Tensor(DType::i64, {2}), table, table}); }, "ids must be i32"));
  EXPECT_TRUE(refuses(
      [&] {
        run(Embedding{from_integers({0}), table, table});
      },
      "out must have shape [1, 4]"));
  EXPECT_TRUE(refuses([&] { run(Embedding{from_integers({0, 1}), table, table}); }, "not overlap table"));
}

}  // namespace
}  // namespace samebits::testing
