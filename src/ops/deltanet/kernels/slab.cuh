// The delta rule on the tensor cores. A warp keeps 16 value columns of a matrix in its registers, as the rows
// of mma.sync's sums.
#pragma once

#include "ops/deltanet/kernels/chunk.cuh"

namespace samebits::deltanet {

// Adds to each token's sums the terms up to its own. The factors of later terms are zero, which only a term
// that is not finite would get past.
__device__ __forceinline__ void add_causally(Sums& sums, const ptx::Matrices& terms,
                                             const ptx::Matrices& factors) {
  constexpr std::uint32_t kExponents = 0x7C007C00;
  constexpr std::uint32_t kSigns = 0x80008000;
  const Sums before = sums;
  sums.add(terms, factors);
  std::uint32_t carries = 0;  // Only a full exponent carries into the sign.
#pragma unroll
  for (const std::uint32_t pair : terms.pairs) carries |= (pair & kExponents) + (kSigns - kExponents);
  if (__builtin_expect(!__any_sync(kAllLanes, (carries & kSigns) != 0), true)) return;
#pragma unroll 1
  for (int token = 0; token < kChunk; ++token) {
    ptx::Matrices earlier = terms;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      if (Sums::column_of(i) > token) earlier.pairs[i / 2] &= i % 2 == 0 ? 0xFFFF0000 : 0xFFFF;
    }
    Sums own = before;
    own.add(earlier, factors);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] = Sums::column_of(i) == token ? own[i] : sums[i];
  }
}

template <bool ByChannel>
class Slab {
 public:
  // With each token's key and query.
  struct Products {
    Sums known;
    Sums read;
  };

  __device__ __forceinline__ Slab(const NetCall& call, const Request& request, int head, int slab)
      : request_(request),
        stored_(reinterpret_cast<float4*>(
                    call.stored_column(request.slot, head, slab * kSlabColumns + Sums::row_of(0))) +
                threadIdx.x % 4),
        mixed_(call.mixed_head(0, head) + slab * kSlabColumns + Sums::row_of(0)),
        mixed_stride_(static_cast<int>(call.norm.x.columns)) {
    if (request.stored_before == 0) return;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float4 top = stored_[step * 4];
      const float4 bottom = stored_[step * 4 + kBottom];
      matrix_[step] = {{{top.x, top.y, bottom.x, bottom.y}, {top.z, top.w, bottom.z, bottom.w}}};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Products multiply(const Keys<ByChannel>& keys) const {
    Products products;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const ptx::Matrices columns = matrix_[step].narrowed();
      products.known.add(columns, keys.keys.right(step));
      products.read.add(columns, keys.queries.right(step));
    }
    return products;
  }

  // Writes the results of the chunk at `start`, and takes it in if it is whole.
  __device__ __forceinline__ void finish(int start, Products products, const Keys<ByChannel>& keys,
                                         const Mixers& mixers, const SlabValues& values) {
    const unsigned lane = threadIdx.x % kWarpLanes;
    const ptx::Matrices targets =
        ptx::load_matrices_transposed(&values.halves[lane / 8 % 2][lane % 8 + lane / 16 * 8]);
    const ptx::Matrices solve = mixers.solve.right(0);
    const ptx::Matrices read = mixers.read.right(0);
    Sums errors;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      const float decay = ByChannel ? 1.0F : mixers.since_start[Sums::column_of(i)];
      const float target = widen(F16{static_cast<std::uint16_t>(targets.pairs[i / 2] >> i % 2 * 16)});
      errors[i] = fmaf(-decay, products.known[i], target);
      products.read[i] *= decay;
    }
    Sums at_end;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i)
      at_end[i] = ByChannel ? 1.0F : mixers.until_end[Sums::column_of(i)];
    decay(keys, mixers);
    Sums changes;
    add_causally(changes, errors.narrowed(), solve);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) at_end[i] *= changes[i];

    const ptx::Matrices left = at_end.narrowed();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      matrix_[step].add(left, stored_keys(keys).right_transposed(step));
    add_causally(products.read, changes.narrowed(), read);
    const int first_row = request_.row_of(start);
    float* mixed = mixed_ + std::int64_t{first_row} * mixed_stride_;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      if (request_.owns(first_row + Sums::column_of(i)))
        mixed[Sums::column_of(i) * mixed_stride_ + i / 2 % 2 * 8] = products.read[i];
    }
    if (start + kChunk == request_.stored_after) store();
  }

 private:
  static constexpr int kBottom = 8 * kSize / 4;  // From a lane's first column to its second.

  static __device__ __forceinline__ const HeadTile& stored_keys(const Keys<ByChannel>& keys) {
    if constexpr (ByChannel)
      return keys.keys_at_end;
    else
      return keys.keys;
  }

  __device__ __forceinline__ void decay(const Keys<ByChannel>& keys, const Mixers& mixers) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        if constexpr (ByChannel) {
          matrix_[step][i] *= keys.decays[step * 16 + Sums::column_of(i)];
        } else {
          matrix_[step][i] *= mixers.since_start[kChunk - 1];
        }
      }
    }
  }

  __device__ __forceinline__ void store() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto value = [&](int i) { return narrow<float>(matrix_[step][i]); };
      stored_[step * 4] = {value(0), value(1), value(4), value(5)};
      stored_[step * 4 + kBottom] = {value(2), value(3), value(6), value(7)};
    }
  }

  const Request& request_;
  float4* stored_;
  float* mixed_;
  int mixed_stride_;
  Sums matrix_[kSteps];
};

}  // namespace samebits::deltanet
