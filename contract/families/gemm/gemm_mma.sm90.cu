#include <type_traits>

#include "core/cuda_check.hpp"
#include "families/gemm/gemm_mma.hpp"
#include "ptx/mma.cuh"

namespace samebits::contract {
namespace {

constexpr int kRows = 16;
constexpr int kColumns = 8;
constexpr int kStepBytes = 32;

// Four bytes from any address, with zeros outside the matrix.
__device__ std::uint32_t load_word(const Matrix& matrix, int row, int first, int width) {
  std::uint32_t word = 0;
  for (int i = 0; i < 4 && row < matrix.rows && first + i < width; ++i) {
    word |= std::uint32_t{matrix.row<const std::uint8_t>(row)[first + i]} << (8 * i);
  }
  return word;
}

// Counted in bytes, the fragments of both widths have one layout.
template <class T>
__device__ void step(float (&d)[4], const ptx::Matrices& a, std::uint32_t b_left, std::uint32_t b_right) {
  if constexpr (std::is_same_v<T, E4m3>) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b_left), "r"(b_right));
  } else {
    ptx::mma_16x8x16<T>(d, a, b_left, b_right);
  }
}

// A warp computes 16 x 8 outputs.
template <class T>
__global__ void mma_gemm(gemm::Problem p, int width) {
  constexpr bool kScaled = std::is_same_v<T, E4m3>;
  const int group = static_cast<int>(threadIdx.x) / 4;
  const int member = static_cast<int>(threadIdx.x) % 4;
  const int top = static_cast<int>(blockIdx.y) * kRows + group;
  const int left = static_cast<int>(blockIdx.x) * kColumns;
  const int chain_bytes = kScaled ? gemm::kKBlockBytes : width;
  float sums[4] = {};
  for (int start = 0; start < width; start += chain_bytes) {
    float chain[4] = {};
    for (int first = start; first < min(start + chain_bytes, width); first += kStepBytes) {
      const int own = first + member * 4;
      const ptx::Matrices a{{load_word(p.a, top, own, width), load_word(p.a, top + 8, own, width),
                             load_word(p.a, top, own + 16, width), load_word(p.a, top + 8, own + 16, width)}};
      const std::uint32_t b_left = load_word(p.b, left + group, own, width);
      const std::uint32_t b_right = load_word(p.b, left + group, own + 16, width);
      __syncwarp();
      step<T>(chain, a, b_left, b_right);
    }
    for (int i = 0; i < 4; ++i) {
      const int row = top + i / 2 * 8;
      if (!kScaled) {
        sums[i] = chain[i];
      } else if (row < p.a.rows) {
        const int block = start / chain_bytes;
        const float scale =
            p.a_scale.row<const float>(row)[block] * p.b_scale.row<const float>(left / kFp8Block)[block];
        sums[i] = fmaf(scale, chain[i], sums[i]);
      }
    }
  }
  for (int i = 0; i < 4; ++i) {
    const int row = top + i / 2 * 8;
    const int column = left + member * 2 + i % 2;
    if (row >= p.a.rows || column >= p.b.rows) continue;
    if (p.out.bias != nullptr) sums[i] += load_float(p.out.bias, p.out.bias_dtype, column);
    store_float(p.out.matrix.row(row), p.out.matrix.dtype, column, sums[i]);
  }
}

}  // namespace

void launch_mma_gemm(const gemm::Problem& problem, Stream stream) {
  const auto kernel = problem.a.dtype == DType::e4m3   ? mma_gemm<E4m3>
                      : problem.a.dtype == DType::bf16 ? mma_gemm<Bf16>
                                                       : mma_gemm<F16>;
  const dim3 blocks(ceil_div(problem.b.rows, kColumns), ceil_div(problem.a.rows, kRows));
  kernel<<<blocks, 32, 0, stream>>>(problem, static_cast<int>(problem.depth_bytes()));
  cuda_check(cudaGetLastError(), "launching the mma.sync GEMM");
}

}  // namespace samebits::contract
