#include "harness/tensors.hpp"

#include "core/parallel.hpp"
#include "numerics/formats.hpp"

namespace samebits::contract {
namespace {

template <class T>
void fill_bell(T* values, std::int64_t count, std::uint64_t seed, float deviation, float mean) {
  constexpr int kMeanOfSum = 131070;  // Of four uniform 16-bit numbers.
  constexpr float kDeviationOfSum = 37837.2F;
  constexpr std::int64_t kGrain = 1 << 16;
  const std::uint64_t start = random_bits(seed, 0);
  parallel_for(count, kGrain, [=](std::int64_t first, std::int64_t end) {
    const float unit = deviation / kDeviationOfSum;
    for (std::int64_t i = first; i < end; ++i) {
      const std::uint64_t bits = random_bits(start, i);
      const auto sum =
          static_cast<int>((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
      values[i] = narrow<T>(static_cast<float>(sum - kMeanOfSum) * unit + mean);
    }
  });
}

}  // namespace

void set_value(const TensorView& view, std::int64_t index, float value) {
  if (view.dtype != DType::e4m3) return store_float(view.data, view.dtype, index, value);
  view.as<E4m3>()[index] = narrow<E4m3>(value);
}

void fill_random(const TensorView& view, std::uint64_t seed, float deviation, float mean) {
  const auto fill = [&]<class T>(T) { fill_bell(view.as<T>(), view.elements(), seed, deviation, mean); };
  view.dtype == DType::e4m3 ? fill(E4m3{}) : with_float_type(view.dtype, fill);
}

Tensor random_tensor(DType dtype, const Dims& shape, std::uint64_t seed, float deviation) {
  Tensor tensor(dtype, shape);
  fill_random(tensor, seed, deviation);
  return tensor;
}

Tensor from_values(DType dtype, const Dims& shape, const std::vector<float>& values) {
  Tensor tensor(dtype, shape);
  for (std::int64_t i = 0, count = shape.product(); i < count; ++i) set_value(tensor, i, values.at(i));
  return tensor;
}

Tensor poisoned(DType dtype, const Dims& shape, Device device) {
  Tensor tensor(dtype, shape, device);
  fill_bytes(tensor, kPoison);
  synchronize(device);
  return tensor;
}

std::vector<double> values_of(const TensorView& view) {
  const Tensor host = Tensor::copy_of(view, Device::cpu());
  std::vector<double> values(view.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (view.dtype == DType::i32) {
      values[i] = host.as<std::int32_t>()[i];
    } else if (view.dtype == DType::e4m3) {
      values[i] = widen(host.as<E4m3>()[i]);
    } else {
      values[i] = load_float(host.view().data, view.dtype, i);
    }
  }
  return values;
}

}  // namespace samebits::contract
