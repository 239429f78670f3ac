#include "core/growing_tensor.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "core/free_memory.hpp"
#include "samebits/error.hpp"
#include "support/on_device.hpp"

namespace samebits::testing {
namespace {

constexpr std::int64_t kColumns = 1000;

class GrowingTensors : public OnDevice {
 protected:
  static void write(const GrowingTensor& tensor) {
    std::vector<std::int32_t> values(tensor.rows() * kColumns);
    std::iota(values.begin(), values.end(), 0);
    copy(TensorView::packed(values.data(), DType::i32, {tensor.rows(), kColumns}),
         tensor.view().slice(0, 0, tensor.rows()));
  }

  static bool is_as_written(const GrowingTensor& tensor, std::int64_t rows) {
    std::vector<std::int32_t> expected(rows * kColumns);
    std::iota(expected.begin(), expected.end(), 0);
    const Tensor got = Tensor::copy_of(tensor.view().slice(0, 0, rows), Device::cpu());
    return std::memcmp(got.view().data, expected.data(), got.view().span_bytes()) == 0;
  }
};

TEST_P(GrowingTensors, KeepTheRowsThatStay) {
  GrowingTensor tensor(DType::i32, {5000, kColumns}, device());
  const void* address = tensor.view().data;
  for (const std::int64_t rows : {1, 524, 525, 5000, 600, 0, 2000}) {
    const std::int64_t kept = std::min(rows, tensor.rows());
    tensor.resize(rows);
    EXPECT_TRUE(kept == 0 || is_as_written(tensor, kept)) << rows;
    EXPECT_TRUE(!device().is_cuda() || tensor.view().data == address);
    write(tensor);
  }
}

TEST_P(GrowingTensors, StayAsTheyWereWithoutMemory) {
  // The host lends more than it has, but no more than its addresses.
  const auto too_many =
      static_cast<std::int64_t>(device().is_cuda() ? installed_bytes(device()) / kColumns : 1ULL << 50);
  GrowingTensor tensor(DType::i32, {too_many, kColumns}, device());
  tensor.resize(3);
  write(tensor);
  EXPECT_THROW(tensor.resize(too_many), Error);
  EXPECT_EQ(tensor.rows(), 3);
  EXPECT_TRUE(is_as_written(tensor, 3));
}

INSTANTIATE_TEST_SUITE_P(On, GrowingTensors, ::testing::Bool(),
                         [](const auto& on_gpu) { return on_gpu.param ? "Gpu" : "Cpu"; });

}  // namespace
}  // namespace samebits::testing
