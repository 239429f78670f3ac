// The delta rule on the tensor cores. A warp keeps 16 value columns of a matrix in its registers, as the rows
// of the sums of mma.sync or wgmma.
#pragma once

#include "ops/deltanet/kernels/chunk.cuh"
#include "ptx/wgmma_halves.cuh"

namespace samebits::deltanet {

// Adds to each token's sums the terms up to its own. The factors of later terms are zero, which only a term
// that is not finite would get past.
template <int Terms>
__device__ __forceinline__ void add_causally(Sums& sums, const Operand<Terms>& terms,
                                             const Operand<Terms>& factors) {
  constexpr std::uint32_t kExponents = 0x7C007C00;
  constexpr std::uint32_t kSigns = 0x80008000;
  const Sums before = sums;
  sums.add(terms, factors);
  std::uint32_t carries = 0;  // Only a full exponent carries into the sign.
#pragma unroll
  for (const std::uint32_t pair : terms.terms[0].pairs)
    carries |= (pair & kExponents) + (kSigns - kExponents);
  if (__builtin_expect(!__any_sync(kAllLanes, (carries & kSigns) != 0), true)) return;
#pragma unroll 1
  for (int token = 0; token < kChunk; ++token) {
    Operand<Terms> earlier = terms;
#pragma unroll
    for (int i = 0; i < Terms * Sums::kCount; ++i) {
      if (Sums::column_of(i % Sums::kCount) > token)
        earlier.terms[i / Sums::kCount].pairs[i / 2 % 4] &= i % 2 == 0 ? 0xFFFF0000 : 0xFFFF;
    }
    Sums own = before;
    own.add(earlier, factors);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] = Sums::column_of(i) == token ? own[i] : sums[i];
  }
}

// With `Wgmma`, the four warps of a warpgroup call each function together.
template <Form F, bool Wgmma = false>
class Slab {
 public:
  __device__ __forceinline__ Slab(const NetCall& call, const Request& request, int head, int slab)
      : request_(request),
        stored_(reinterpret_cast<float4*>(
                    call.stored_column(request.slot, head, slab * kSlabColumns + Sums::row_of(0))) +
                threadIdx.x % 4),
        mixed_stride_(static_cast<int>(call.norm.x.columns)),
        row_(request.stored_before - request.first + Sums::column_of(0)),
        mixed_(call.mixed_head(0, head) + std::int64_t{request.first_row + row_} * mixed_stride_ +
               slab * kSlabColumns + Sums::row_of(0)) {
    if (request.stored_before == 0) return;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float4 top = stored_[step * 4];
      const float4 bottom = stored_[step * 4 + kBottom];
      matrix_[step] = {{{top.x, top.y, bottom.x, bottom.y}, {top.z, top.w, bottom.z, bottom.w}}};
    }
  }

  // The first half of the chunk at `start`. The matrix decays while the tensor cores work.
  __device__ __forceinline__ void multiply(int start, const Keys<F>& keys, const Mixers<F>& mixers) {
    const float head_decay =
        kByChannel<F> ? 1.0F : static_cast<const volatile float&>(mixers.since_start[kChunk - 1]);
    if constexpr (Wgmma) {
      await(matrix_);  // Nothing is pending, but ptxas would otherwise wait before the decay.
      Operand<kTerms<F>> columns[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        columns[step] = matrix_[step].template narrowed<kTerms<F>>();
        ptx::pin(columns[step].terms);
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        start_step<false>(as_fragment(products_), columns[step], keys.heads, step);
      ptx::wgmma_commit();
    } else {
      products_ = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto columns = matrix_[step].template narrowed<kTerms<F>>();
        products_.known.add(columns, keys.heads.right(kKeyRows, step));
        products_.read.add(columns, keys.heads.right(kQueryRows, step));
      }
    }
    // Without the branch, ptxas would put this off until the matrix is needed.
    if (is_whole(start)) decay(keys, head_decay);
  }

  // Writes the chunk's results, and takes it in if it is whole.
  __device__ __forceinline__ void finish(int start, const Keys<F>& keys, const Mixers<F>& mixers,
                                         const SlabValues<F>& values) {
    Sums errors = values.transposed();
    const auto solve = mixers.factors.right(kKeyRows, 0);
    Sums results;
    Sums at_end;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      results[i] = kByChannel<F> ? 1.0F : mixers.since_start[Sums::column_of(i)];
      at_end[i] = kByChannel<F> ? 1.0F : mixers.until_end[Sums::column_of(i)];
    }
    await(products_);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      errors[i] = fmaf(-results[i], products_.known[i], errors[i]);
      results[i] *= products_.read[i];
    }
    Sums changes;
    add_causally(changes, errors.narrowed<kTerms<F>>(), solve);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) at_end[i] *= changes[i];

    auto left = at_end.narrowed<kTerms<F>>();
    if constexpr (Wgmma) {
      ptx::pin(left.terms);
      ptx::wgmma_fence();
      start_step<true>(as_fragment(matrix_), left, keys.stored(), 0);
      ptx::wgmma_commit();
    } else if (is_whole(start)) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        matrix_[step].add(left, keys.stored().right_transposed(0, step));
    }
    add_causally(results, changes.narrowed<kTerms<F>>(), mixers.factors.right(kQueryRows, 0));
    write(results);
    await(matrix_);
  }

  __device__ __forceinline__ void store() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto value = [&](int i) { return narrow<float>(matrix_[step][i]); };
      stored_[step * 4] = {value(0), value(1), value(4), value(5)};
      stored_[step * 4 + kBottom] = {value(2), value(3), value(6), value(7)};
    }
  }

 private:
  static constexpr int kBottom = 8 * kSize / 4;  // From a lane's first column to its second.

  // Of the matrix, with each token's key and query.
  struct Products {
    Sums known;
    Sums read;
  };

  [[nodiscard]] __device__ __forceinline__ bool is_whole(int start) const {
    return start + kChunk <= request_.end();
  }

  template <class AllSums>
  static __device__ __forceinline__ auto& as_fragment(AllSums& sums) {
    return reinterpret_cast<ptx::Fragment<sizeof(sums) / sizeof(Sums) * 16>&>(sums);
  }

  template <class AllSums>
  static __device__ __forceinline__ void await(AllSums& sums) {
    if constexpr (Wgmma) {
      ptx::wgmma_wait<0>();
      as_fragment(sums).pin();
    }
  }

  // Over a step's columns of `tile`, from zero in the first; or over its first sixteen rows.
  template <bool Transposed, int Columns, class Right>
  static __device__ __forceinline__ void start_step(ptx::Fragment<Columns>& sums,
                                                    const Operand<kTerms<F>>& left, const Right& tile,
                                                    int step) {
    const auto rows = ptx::UnswizzledRows<Right::kVecBytes, Transposed>::at(&tile);
    bool keep = Transposed || step > 0;
    for_each_product<kTerms<F>>([&](int of_left, int of_right) {
      ptx::wgmma_half_step<F16>(sums, left.terms[of_left], rows.skip_vecs(of_right * kChains + 2 * step),
                                keep);
      keep = true;
    });
  }

  __device__ __forceinline__ void decay(const Keys<F>& keys, float head_decay) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        if constexpr (kByChannel<F>) {
          matrix_[step][i] *= keys.decays[step * 16 + Sums::column_of(i)];
        } else {
          matrix_[step][i] *= head_decay;
        }
      }
    }
  }

  __device__ __forceinline__ void write(Sums& results) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      const int token = i / 4 * 8 + i % 2;
      if (static_cast<unsigned>(row_ + token) < static_cast<unsigned>(request_.rows))
        (mixed_ + token * mixed_stride_)[i / 2 % 2 * 8] = results[i];
    }
    row_ += kChunk;
    mixed_ += kChunk * mixed_stride_;
  }

  const Request& request_;
  float4* stored_;
  int mixed_stride_;
  int row_;  // Of this lane's first token in the next chunk, among the request's.
  float* mixed_;
  Sums matrix_[kSteps];
  Products products_;
};

}  // namespace samebits::deltanet
