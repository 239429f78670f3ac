// Memory for cases, allocated and filled once and then lent to one case after another.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "samebits/tensor.hpp"

namespace samebits::bench {

struct Gaussian {
  float mean = 0;
  float deviation = 1;
};

// As quantizing Gaussian values of deviation 1 gives.
inline constexpr Gaussian kFp8Values{0, 140};
inline constexpr Gaussian kFp8Scales{0.007F, 0.0007F};

// Distinct packed tensors of one shape.
struct Copies {
  TensorView first;
  std::int64_t stride_bytes = 0;

  TensorView operator[](int index) const {
    TensorView view = first;
    view.data = first.as<std::byte>() + index * stride_bytes;
    return view;
  }
};

class Pools {
 public:
  using MakeRandom =
      std::function<Tensor(DType, const Dims&, std::uint64_t seed, float mean, float deviation)>;

  // A pool grows by at least `chunk_bytes` at a time.
  Pools(Device device, MakeRandom make_random, std::int64_t chunk_bytes)
      : device_(device), make_random_(std::move(make_random)), chunk_bytes_(chunk_bytes) {}

  // Later cases get the same values, so nothing may write to these. Those of i16 are uniformly random bits.
  Copies random(DType dtype, const Dims& shape, int copies = 1, Gaussian values = {});
  // With any content.
  Copies scratch(DType dtype, const Dims& shape, int copies = 1);
  std::span<std::byte> workspace(std::size_t bytes);
  TensorView indices(const std::vector<std::int32_t>& values);

  // Takes back all that was lent.
  void reclaim();
  // Frees it too.
  void release();

 private:
  struct Chunk {
    Tensor memory;
    std::int64_t bytes = 0;
    std::int64_t lent = 0;
  };
  using Pool = std::vector<Chunk>;

  Copies lend(Pool& pool, DType dtype, const Dims& shape, int copies,
              const std::function<Tensor(std::int64_t bytes)>& allocate) const;

  Device device_;
  MakeRandom make_random_;
  std::int64_t chunk_bytes_;
  std::uint64_t next_seed_ = 0;
  std::map<std::tuple<DType, float, float>, Pool> random_;
  Pool scratch_;
};

}  // namespace samebits::bench
