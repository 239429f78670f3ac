// fp8_decode, fp8_batch and bf16_gemm.
#include <fmt/core.h>

#include <array>

#include "bench/cases.hpp"
#include "bench/cublaslt.hpp"
#include "bench/samples.hpp"
#include "core/portable.hpp"
#include "samebits/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits::bench {
namespace {

struct Shape {
  std::int64_t n;
  std::int64_t k;
  std::vector<std::int64_t> benchmarked_rows;
  DType out = DType::bf16;
  bool has_fp8 = true;
  std::int64_t max_rows = 4096;
};

std::vector<Shape> shapes() {
  const std::vector<std::int64_t> usual{1, 4, 16, 64, 128, 256, 1024, 4096};
  return {// DeepSeek-V3's, with row counts just past a tile, and a ragged shape.
          {2112, 7168, usual},
          {576, 7168, usual},
          {24576, 1536, usual},
          {7168, 16384, usual},
          {4096, 7168, {1, 4, 16, 64, 68, 128, 132, 256, 260, 1024, 4096}},
          {7168, 2048, usual},
          {4104, 7184, {128, 4096}},
          // Qwen3-8B's and Qwen3-30B-A3B's.
          {6144, 4096},
          {4096, 4096},
          {24576, 4096},
          {4096, 12288},
          {5120, 2048},
          {2048, 4096},
          // Those of them that write to the residual stream.
          {4096, 4096, {}, DType::f32},
          {4096, 12288, {}, DType::f32},
          {2048, 4096, {}, DType::f32},
          // Their router and their heads, which get at most 512 rows.
          {128, 2048, {}, DType::f32, false},
          {151936, 4096, {}, DType::f32, false, 512},
          {151936, 2048, {}, DType::f32, false, 512}};
}

constexpr std::array kSweptRows{1,   4,   8,   16,  32,  64,  68,   96,   128,
                                132, 192, 256, 260, 384, 512, 1024, 2048, 4096};

// Qwen3.5-35B-A3B's quantized projections: of a delta net, of attention, and the shared expert's two.
std::vector<Shape> hybrid_fp8_shapes() {
  return {{12288, 2048}, {9216, 2048}, {1024, 2048}, {2048, 512, {}, DType::f32}};
}

std::vector<Shape> large_fp8_shapes() {
  return {// GLM-5's attention, MLP and shared expert.
          {2624, 6144},
          {20480, 2048},
          {6144, 16384, {}, DType::f32},
          {24576, 6144},
          {6144, 12288, {}, DType::f32},
          {4096, 6144},
          {6144, 2048, {}, DType::f32},
          // DeepSeek-V4-Flash's.
          {1536, 4096},
          {32768, 1024},
          {40960, 1024},
          {4096, 8192, {}, DType::f32},
          {4096, 2048, {}, DType::f32},
          // MiMo's attention, and the output projection of GLM-5.3-Flash's.
          {14848, 4096},
          {13568, 4096},
          {4096, 16384, {}, DType::f32}};
}

// Routers, DeepSeek-V4-Flash's compressors, and the output projection of MiMo and of KDA.
std::vector<Shape> large_bf16_shapes() {
  return {{256, 6144, {}, DType::f32},
          {256, 4096, {}, DType::f32},
          {2560, 4096, {}, DType::f32},
          {1024, 4096, {}, DType::f32},
          {4096, 8192, {}, DType::f32}};
}

std::vector<Shape> hybrid_bf16_shapes() {
  const auto of_flash_next = [](std::int64_t n, std::int64_t k, DType out) {
    return Shape{.n = n, .k = k, .out = out, .max_rows = 8192};
  };
  return {// Qwen3.5-35B-A3B's decay and step, router, and head.
          {64, 2048},
          {257, 2048, {}, DType::f32},
          {.n = 248320, .k = 2048, .out = DType::f32, .max_rows = 64},
          // Qwen3.8-Flash-Next's mixers, shared expert, router, n-gram embedding and head.
          of_flash_next(16480, 2560, DType::bf16),
          of_flash_next(13952, 2560, DType::bf16),
          of_flash_next(2560, 6144, DType::f32),
          of_flash_next(1280, 2560, DType::bf16),
          of_flash_next(2560, 640, DType::f32),
          of_flash_next(513, 2560, DType::f32),
          of_flash_next(12800, 2560, DType::bf16),
          {.n = 248320, .k = 2560, .out = DType::f32, .max_rows = 64}};
}

// An entry of the table serves all row counts down to the entry before it, so the gaps cannot be much wider.
constexpr std::array kHybridRows{1, 16, 64, 256, 1024, 4096, 8192};

// Eight rows, in three blocks of columns.
template <class Op>
bool matches_twin(const Op& op) {
  const std::int64_t n = op.b.shape[0];
  const std::vector<std::int64_t> rows = sample_indices(op.a.shape[0], 8);
  const Tensor a = gather_rows(op.a, rows);
  const Tensor got = gather_rows(op.out, rows);
  return std::ranges::all_of(sample_indices(fp8_blocks(n), 3), [&](std::int64_t block) {
    const std::int64_t first = block * kFp8Block;
    const std::int64_t count = std::min(kFp8Block, n - first);
    const Tensor b = Tensor::copy_of(op.b.slice(0, first, count), Device::cpu());
    const Tensor expected(op.out.dtype, {std::ssize(rows), count});
    if constexpr (std::is_same_v<Op, Fp8Gemm>) {
      run(Fp8Gemm{a, gather_rows(op.a_scale, rows), b, gather_rows(op.b_scale, {block}), expected});
    } else {
      run(DenseGemm{a, b, expected});
    }
    return same_bytes(got.view().slice(1, first, count), expected);
  });
}

template <class Op>
Problem make(Pools& pools, std::int64_t m, const Shape& shape) {
  constexpr bool kFp8 = std::is_same_v<Op, Fp8Gemm>;
  constexpr DType kInput = kFp8 ? DType::e4m3 : DType::bf16;
  constexpr Gaussian kValues = kFp8 ? kFp8Values : Gaussian{};
  const std::int64_t n = shape.n;
  const std::int64_t k = shape.k;
  const std::int64_t weight_bytes = n * k * static_cast<std::int64_t>(size_of(kInput));
  const Rotation rotation = Rotation::of_weights(weight_bytes);
  const std::int64_t control_rows = kFp8 ? round_up(m, kCublasLtFp8Rows) : m;
  const Copies b = pools.random(kInput, {n, k}, rotation.copies, kValues);
  const TensorView a = pools.random(kInput, {control_rows, k}, 1, kValues)[0];
  const TensorView out = pools.scratch(shape.out, {control_rows, n})[0];

  Op first{.a = a.slice(0, 0, m), .out = out.slice(0, 0, m), .constant_weights = true};
  Copies b_scale;
  if constexpr (kFp8) {
    first.a_scale = pools.random(DType::f32, {m, fp8_blocks(k)}, 1, kFp8Scales)[0];
    b_scale = pools.random(DType::f32, {fp8_blocks(n), fp8_blocks(k)}, rotation.copies, kFp8Scales);
  }
  const auto op_on = [=](int copy) {
    Op op = first;
    op.b = b[copy];
    if constexpr (kFp8) op.b_scale = b_scale[copy];
    return op;
  };
  const Work work{static_cast<double>(weight_bytes), 2.0 * m * n * k, kFp8 ? kPeak8Bit : kPeak16Bit};
  Problem problem = make_problem(pools, rotation, work, {{first.out}}, op_on);
  problem.matches_twin = [=] { return matches_twin(op_on(0)); };
  if (shape.out == DType::bf16)
    problem.controls = [=, &pools] { return cublaslt_gemms(pools, a, b, rotation.copies, out); };
  return problem;
}

template <class Op>
std::vector<Case> cases() {
  constexpr bool kFp8 = std::is_same_v<Op, Fp8Gemm>;
  constexpr std::int64_t kMaxDecodeRows = 16;
  std::vector<Case> list;
  const auto add = [&](const char* family, std::int64_t m, const Shape& shape) {
    if ((kFp8 && !shape.has_fp8) || m > shape.max_rows) return;
    list.push_back({.family = family,
                    .name = fmt::format("{}_gemm/m{}_n{}_k{}{}", kFp8 ? "fp8" : "bf16", m, shape.n, shape.k,
                                        shape.out == DType::f32 ? "_f32" : ""),
                    .benchmarked = std::ranges::count(shape.benchmarked_rows, m) > 0,
                    .make = [=](Pools& pools) { return make<Op>(pools, m, shape); }});
  };
  for (const Shape& shape : shapes()) {
    for (const std::int64_t m : kSweptRows) {
      const char* fp8_family = m <= kMaxDecodeRows ? "fp8_decode" : "fp8_batch";
      add(kFp8 ? fp8_family : "bf16_gemm", m, shape);
    }
  }
  for (const Shape& shape : kFp8 ? hybrid_fp8_shapes() : hybrid_bf16_shapes()) {
    for (const std::int64_t m : kHybridRows) add(kHybridShapes, m, shape);
  }
  for (const Shape& shape : kFp8 ? large_fp8_shapes() : large_bf16_shapes()) {
    for (const std::int64_t m : {1, 4, 16, 32, 64}) add(kLargeShapes, m, shape);
  }
  return list;
}

const Registration kFp8Cases(Fp8Gemm::kName, cases<Fp8Gemm>);
const Registration kDenseCases(DenseGemm::kName, cases<DenseGemm>);

}  // namespace
}  // namespace samebits::bench
