#include "core/check.hpp"
#include "core/matrix.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

TEST(TensorView, ReshapesAColumnRangeWithoutCopying) {
  const Tensor buffer(DType::bf16, {6, 40});
  const TensorView heads = buffer.view().slice(1, 8, 24).reshape({2, 3, 4, 6});
  EXPECT_EQ(heads.strides, (Dims{120, 40, 6, 1}));
  EXPECT_EQ(heads.reshape({6, 24}).strides, (Dims{40, 1}));
  EXPECT_TRUE(refuses([&] { (void)heads.reshape({24, 6}); }, "needs a copy"));
  EXPECT_TRUE(refuses([&] { (void)heads.slice(1, 2, 2); }, "cannot take"));
}

TEST(TensorView, FlattensOnlyEvenlySpacedRows) {
  const Tensor buffer(DType::f32, {4, 5, 16});
  const Matrix flat = as_matrix(buffer.view().slice(2, 0, 8));
  EXPECT_EQ(flat.rows, 20);
  EXPECT_EQ(flat.row_bytes, 64);
  EXPECT_FALSE(is_matrix(buffer.view().slice(1, 0, 3)));
  EXPECT_EQ(as_matrix(buffer.view().slice(1, 2, 1)).row_bytes, 320);
}

TEST(Tensor, CopiesStridedRows) {
  const Tensor source = from_values(DType::f32, {2, 3}, {1, 2, 3, 4, 5, 6});
  EXPECT_EQ(values_of(source.view().slice(1, 1, 2)), (std::vector<double>{2, 3, 5, 6}));
}

TEST(Tensor, RefusesSizesThatOverflow) {
  EXPECT_TRUE(refuses([] { const Tensor huge(DType::f32, {1LL << 40, 1LL << 40}); }, "too large"));
}

TEST(Checker, TellsColumnRangesFromOverlaps) {
  const Tensor buffer(DType::f32, {4, 16});
  const TensorView left = buffer.view().slice(1, 0, 8);
  Checker check("op");
  EXPECT_NO_THROW(check.tensor("out", left).apart_from("x", buffer.view().slice(1, 8, 8)));
  EXPECT_TRUE(refuses([&] { check.tensor("out", left).apart_from("x", buffer.view().slice(1, 7, 8)); },
                      "op: out must not overlap x"));
}

TEST(Checker, RefusesMixedDevices) {
  const Tensor tensor(DType::f32, {4});
  TensorView elsewhere = tensor;
  elsewhere.device = Device::cuda(1);
  Checker check("op");
  check.tensor("a", tensor);
  EXPECT_TRUE(refuses([&] { check.tensor("b", elsewhere); }, "b is on cuda:1, but a is on cpu"));
}

}  // namespace
}  // namespace samebits::testing
