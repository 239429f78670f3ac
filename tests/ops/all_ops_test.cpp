#include "ops/all_ops.hpp"

#include <gtest/gtest.h>

#include <set>

#include "core/fields.hpp"
#include "families/families.hpp"

namespace samebits {
namespace {

TEST(AllOps, AreTheOpsOfTheContract) {
  std::multiset<std::string_view> listed;
  AllOps::for_each([&]<class Op>() { listed.insert(Op::kName); });
  std::multiset<std::string_view> registered;
  for (const contract::Spec& spec : contract::all_specs()) registered.insert(spec.op);
  EXPECT_EQ(listed, registered);
}

TEST(Fields, AreTiedInOrder) {
  static_assert(kFieldCount<Exl3Linears> == 1 && kFieldCount<Fp8Moe> == 5 &&
                kFieldCount<GatedDeltaNet> == 18);
  RmsNorm norm;
  const auto [x, weight, out, delta, epsilon] = tie_fields(norm);
  EXPECT_EQ(&x, &norm.x);
  EXPECT_EQ(&weight, &norm.weight);
  EXPECT_EQ(&out, &norm.out);
  EXPECT_EQ(&delta, &norm.delta);
  EXPECT_EQ(&epsilon, &norm.epsilon);

  const Activation activation;
  std::vector<const void*> visited;
  for_each_field(activation, [&](const auto& field) { visited.push_back(&field); });
  EXPECT_EQ(visited, (std::vector<const void*>{&activation.kind, &activation.alpha, &activation.limit}));
}

}  // namespace
}  // namespace samebits
