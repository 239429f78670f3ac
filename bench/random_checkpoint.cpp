#include "bench/random_checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <string>

#include "core/parallel.hpp"
#include "engine/loaded_model.hpp"
#include "harness/tensors.hpp"
#include "models/architecture.hpp"
#include "ops/gemm/exl3/order.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits::bench {
namespace {

using Values = Inventory::Values;

// A pool repeats after this many values. It is prime, so no two rows of a table start alike.
constexpr std::int64_t kPeriod = 1'048'573;
constexpr std::int64_t kOffsetUnit = 16;

std::shared_ptr<void> allocate(std::int64_t bytes, [[maybe_unused]] Device destination) {
#if SAMEBITS_HAS_CUDA
  if (destination.is_cuda()) {
    void* data = nullptr;
    cuda_check(cudaMallocHost(&data, bytes), "allocating pinned memory");
    return {data, cudaFreeHost};
  }
#endif
  const auto owner = std::make_shared<Tensor>(DType::u8, Dims{bytes});
  return {owner, owner->view().data};
}

void fill_repeating(const TensorView& pool, const Values& values, std::int64_t period, std::uint64_t seed) {
  const TensorView start = pool.slice(0, 0, period);
  if (values.dtype == DType::i16) {
    std::generate_n(start.as<std::uint16_t>(), period, std::mt19937_64(seed));
  } else {
    contract::fill_random(start, seed, values.deviation, values.mean);
  }
  parallel_for(pool.elements() / period - 1, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) {
      std::memcpy(pool.as<std::byte>() + (i + 1) * start.span_bytes(), start.data, start.span_bytes());
    }
  });
}

}  // namespace

RandomCheckpoint::RandomCheckpoint(const ModelShape& config, WeightFormat format, std::uint64_t seed,
                                   Device destination) {
  const Inventory inventory = inventory_of(config, format);
  std::mt19937_64 random(seed);
  for (const auto& [values, list] : inventory.wanted) {
    std::int64_t largest = 0;
    for (const Inventory::Wanted& one : list) largest = std::max(largest, one.shape.product());
    const std::int64_t period = std::min(kPeriod, 2 * largest + 1);
    const std::int64_t count = round_up(largest, period) + period;
    pools_.push_back(allocate(count * static_cast<std::int64_t>(size_of(values.dtype)), destination));
    const TensorView pool = TensorView::packed(pools_.back().get(), values.dtype, {count});
    fill_repeating(pool, values, period, random());
    for (const auto& [name, shape] : list) {
      const auto offset = static_cast<std::int64_t>(random() % period) / kOffsetUnit * kOffsetUnit;
      tensors_.emplace(name, pool.slice(0, offset, shape.product()).reshape(shape));
    }
  }
  static constexpr std::uint32_t kMarker = exl3::kMul1Multiplier;
  for (const std::string& name : inventory.markers) {
    tensors_.emplace(name, TensorView::packed(&kMarker, DType::i32, {}));
  }
  integers_ = inventory.integers;
  for (const auto& [name, listed] : integers_) {
    tensors_.emplace(name, TensorView::packed(listed.values.data(), DType::i64, listed.shape));
  }
}

std::size_t RandomCheckpoint::device_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (name.find(Inventory::kNgramTable) == std::string::npos) bytes += tensor.span_bytes();
  }
  return bytes;
}

Model model_of(const ModelShape& config, const Model::Weights& tensors, const LoadOptions& options) {
  return Model(
      std::make_shared<LoadedModel>(read_model_config(config.config()), stored_in(tensors), options));
}

}  // namespace samebits::bench
