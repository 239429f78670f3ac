#include "support/tensors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "samebits/error.hpp"

namespace samebits::testing {

std::filesystem::path data_path(const std::string& name) {
  return std::filesystem::path("tests/data") / name;
}

double relative_error(const std::vector<double>& got, const std::vector<double>& expected) {
  EXPECT_EQ(got.size(), expected.size());
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += (got.at(i) - expected[i]) * (got.at(i) - expected[i]);
    norm += expected[i] * expected[i];
  }
  return std::sqrt(error / norm);
}

::testing::AssertionResult same_bits(const TensorView& got, const TensorView& expected) {
  if (got.shape != expected.shape || got.dtype != expected.dtype) {
    return ::testing::AssertionFailure() << to_string(got.dtype) << to_string(got.shape) << " against "
                                         << to_string(expected.dtype) << to_string(expected.shape);
  }
  const Tensor left = Tensor::copy_of(got, Device::cpu());
  const Tensor right = Tensor::copy_of(expected, Device::cpu());
  if (std::equal(left.as<char>(), left.as<char>() + left.view().span_bytes(), right.as<char>()))
    return ::testing::AssertionSuccess();
  const auto element = [size = size_of(got.dtype)](const Tensor& tensor, std::int64_t index) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, tensor.as<std::byte>() + index * size, size);
    return bits;
  };
  std::int64_t differing = 0;
  std::int64_t first = 0;
  for (std::int64_t i = 0; i < got.elements(); ++i) {
    if (element(left, i) != element(right, i) && differing++ == 0) first = i;
  }

  return ::testing::AssertionFailure()
         << fmt::format("{} of {} differ; first at row {}, column {}: {:#x}, expected {:#x}", differing,
                        to_string(got.shape), first / got.shape[-1], first % got.shape[-1],
                        element(left, first), element(right, first));
}

::testing::AssertionResult refuses(const std::function<void()>& call, const std::string& words) {
  try {
    call();
  } catch (const InvalidArgument& error) {
    if (std::strstr(error.what(), words.c_str()) != nullptr) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "refused with: " << error.what();
  }
  return ::testing::AssertionFailure() << "not refused";
}

}  // namespace samebits::testing
