// The delta rule on the tensor cores. A warp keeps 16 value columns of a matrix in its registers, as the rows
// of the sums of mma.sync or wgmma.
#pragma once

#include <cuda/std/bit>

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

// Where a slab waits in shared memory, while its two terms take its registers.
template <Form F>
struct ParkedSlab {};
template <>
struct ParkedSlab<Form::split> {
  float4 vecs[2 * kSteps][kWarpLanes];

  __device__ __forceinline__ void put(const Sums (&matrix)[kSteps]) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float* own = matrix[i / 2].halves[i % 2];
      vecs[i][threadIdx.x % kWarpLanes] = {own[0], own[1], own[2], own[3]};
    }
  }
  __device__ __forceinline__ void get(Sums (&matrix)[kSteps]) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float4 left = vecs[2 * step][threadIdx.x % kWarpLanes];
      const float4 right = vecs[2 * step + 1][threadIdx.x % kWarpLanes];
      matrix[step] = {{{left.x, left.y, left.z, left.w}, {right.x, right.y, right.z, right.w}}};
    }
  }
};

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

  // The first half of the chunk at `start`. The matrix decays while the tensor cores work, unless its update
  // does that.
  __device__ __forceinline__ void multiply(int start, const Keys<F>& keys, const Mixers<F>& mixers) {
    const float head_decay =
        F == Form::plain ? static_cast<const volatile float&>(mixers.since_start[kChunk - 1]) : 1.0F;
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
      for (int step = 0; step < kSteps; ++step) {
        const auto rows = rows_of<false>(keys.heads).skip_vecs(2 * step);
        ptx::wgmma_half_step<F16>(
            as_fragment(step < Products::kFirstLateStep ? products_.early : products_.late),
            columns[step].terms[0], rows, step % Products::kFirstLateStep > 0);
        if constexpr (kIsSplit) start_cross_terms(products_.cross, columns[step], rows, step > 0);
      }
      ptx::wgmma_commit();
    } else {
      multiply_in_steps(keys, [&](int step) { return matrix_[step].template narrowed<kTerms<F>>(); });
    }
    // Without the branch, ptxas would put this off until the matrix is needed.
    if (!kIsSplit && is_whole(start)) decay(keys, head_decay);
  }

  // Writes the chunk's results, and takes it in if it is whole.
  __device__ __forceinline__ void finish(int start, const Keys<F>& keys, const Mixers<F>& mixers,
                                         const SlabValues<F>& values) {
    Sums errors = values.transposed();
    const auto solve = mixers.factors.right_transposed(kKeyRows, 0);
    Sums results = by_token(mixers.since_start);
    Sums at_end = by_token(mixers.until_end);
    if constexpr (Wgmma) {
      await(products_.early);
      if constexpr (kIsSplit) {
        as_fragment(products_.late).pin();
        as_fragment(products_.cross).pin();
      }
      products_.join();
    }
    start_results(errors, results);
    Sums changes = changes_of(errors, errors.narrowed<kTerms<F>>(), solve, mixers);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) at_end[i] *= changes[i];
    take_in(start, at_end.narrowed<kTerms<F>>(), keys, mixers,
            [&] { end_results(results, changes, mixers); });
  }

  // The same in two other halves, for the shortest time from a chunk's operands to its results. await_next()
  // first gives the keys, the values and the decays, and then the factors. Returns the changes.
  template <class Await>
  __device__ __forceinline__ Sums write_results(int start, const Keys<F>& keys, const Mixers<F>& mixers,
                                                const SlabValues<F>& values, ParkedSlab<F>& parked,
                                                const Await& await_next) {
    if constexpr (kIsSplit) {
      if (is_whole(start)) parked.put(matrix_);
      // Zeros are their own terms. Without the branch, ptxas would put this off until after the wait.
      if (start > 0) {
#pragma unroll
        for (Sums& sums : matrix_) sums = cuda::std::bit_cast<Sums>(sums.narrowed<2>());
      }
      await_next();
      multiply_in_steps(keys, [&](int step) { return cuda::std::bit_cast<Operand<2>>(matrix_[step]); });
    } else {
      await_next();
      multiply(start, keys, mixers);
    }
    Sums results = by_token(mixers.since_start);
    Sums errors = values.transposed();
    start_results(errors, results);
    const auto terms = errors.narrowed<kTerms<F>>();
    await_next();
    Sums changes = changes_of(errors, terms, mixers.factors.right_transposed(kKeyRows, 0), mixers);
    end_results(results, changes, mixers);
    return changes;
  }

  // After that, if the chunk is whole.
  __device__ __forceinline__ void update(int start, Sums changes, const Keys<F>& keys,
                                         const Mixers<F>& mixers, const ParkedSlab<F>& parked) {
    if constexpr (kIsSplit) parked.get(matrix_);
    Sums at_end = by_token(mixers.until_end);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) at_end[i] *= changes[i];
    take_in(start, at_end.narrowed<kTerms<F>>(), keys, mixers, [] {});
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
  static constexpr bool kIsSplit = kTerms<F> == 2;
  static constexpr int kBottom = 8 * kSize / 4;  // From a lane's first column to its second.

  // Of the matrix, with each token's key and then its query.
  using Products = HeadSums<kTerms<F>, 2>;
  static constexpr int kKnown = 0;
  static constexpr int kRead = 1;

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

  template <bool Transposed, class Right>
  static __device__ __forceinline__ auto rows_of(const Right& tile) {
    return ptx::UnswizzledRows<Right::kVecBytes, Transposed>::at(&tile);
  }

  template <class AllSums, class Rows>
  static __device__ __forceinline__ void start_cross_terms(AllSums& sums, const Operand<2>& left, Rows right,
                                                           bool keep) {
    ptx::wgmma_half_step<F16>(as_fragment(sums), left.terms[1], right, keep);
    ptx::wgmma_half_step<F16>(as_fragment(sums), left.terms[0], right.skip_vecs(kChains), true);
  }

  template <class Columns>
  __device__ __forceinline__ void multiply_in_steps(const Keys<F>& keys, const Columns& columns_of) {
    products_ = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Operand<kTerms<F>> columns = columns_of(step);
      products_.add(step, columns, keys.heads.right(kKeyRows, step), kKnown);
      products_.add(step, columns, keys.heads.right(kQueryRows, step), kRead);
    }
    products_.join();
  }

  // Adds the changes to the matrix, and calls meanwhile().
  template <class Meanwhile>
  __device__ __forceinline__ void take_in(int start, Operand<1> changes, const Keys<F>& keys,
                                          const Mixers<F>& /*mixers*/, const Meanwhile& meanwhile) {
    if constexpr (Wgmma) {
      ptx::pin(changes.terms);
      ptx::wgmma_fence();
      ptx::wgmma_half_step<F16>(as_fragment(matrix_), changes.terms[0], rows_of<true>(keys.stored()), true);
      ptx::wgmma_commit();
    } else if (is_whole(start)) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        matrix_[step].add(changes, keys.stored().right_transposed(0, step));
    }
    meanwhile();
    await(matrix_);
  }

  // The tensor cores would truncate the matrix, chunk after chunk. So they only sum what it gains.
  template <class Meanwhile>
  __device__ __forceinline__ void take_in(int start, Operand<2> changes, const Keys<F>& keys,
                                          const Mixers<F>& mixers, const Meanwhile& meanwhile) {
    const float head_decay = mixers.since_start[kChunk - 1];
    Sums gains[kSteps];
    const auto scale = [&](int step) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) gains[step][i] *= 1 / kSecondTermGain;
    };
    const auto add = [&](int step) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i)
        matrix_[step][i] = fmaf(matrix_[step][i], head_decay, gains[step][i]);
    };
    if constexpr (Wgmma) {
      ptx::pin(changes.terms);
      as_fragment(gains).pin();
      ptx::wgmma_fence();
      start_cross_terms(gains, changes, rows_of<true>(keys.heads), false);
      ptx::wgmma_commit();
      meanwhile();
      await(gains);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) scale(step);
      as_fragment(gains).pin();
      ptx::wgmma_fence();
      ptx::wgmma_half_step<F16>(as_fragment(gains), changes.terms[0], rows_of<true>(keys.heads), true);
      ptx::wgmma_commit();
      await(gains);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) add(step);
    } else {
      meanwhile();
      if (!is_whole(start)) return;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Operand<2> right = keys.heads.right_transposed(0, step);
        gains[step].add_cross_terms(changes, right);
        scale(step);
        gains[step].add_first_terms(changes, right);
        add(step);
      }
    }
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

  // A decay for each token, unless the keys hold those.
  static __device__ __forceinline__ Sums by_token(const float (&decays)[kChunk]) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] = kByChannel<F> ? 1.0F : decays[Sums::column_of(i)];
    return sums;
  }

  // Turns the values into errors, and the decays since the start into what the matrix gives the results.
  __device__ __forceinline__ void start_results(Sums& values, Sums& decays) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      values[i] = fmaf(-decays[i], products_.early[kKnown][i], values[i]);
      decays[i] *= products_.early[kRead][i];
    }
  }

  static __device__ __forceinline__ void add_own(Sums& sums, Sums& terms, const float (&factors)[kChunk]) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums[i] = fmaf(factors[Sums::column_of(i)], terms[i], sums[i]);
  }

  static __device__ __forceinline__ Sums changes_of(Sums& errors, const Operand<kTerms<F>>& terms,
                                                    const Operand<kTerms<F>>& solve,
                                                    const Mixers<F>& mixers) {
    Sums changes;
    add_causally(changes, terms, solve);
    if constexpr (kIsSplit) add_own(changes, errors, mixers.own_solve);
    return changes;
  }

  __device__ __forceinline__ void end_results(Sums& results, Sums& changes, const Mixers<F>& mixers) {
    add_causally(results, changes.narrowed<kTerms<F>>(), mixers.factors.right(kQueryRows, 0));
    if constexpr (kIsSplit) add_own(results, changes, mixers.own_read);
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
