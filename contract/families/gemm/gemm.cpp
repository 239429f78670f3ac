// The planted faults and the baseline of both GEMMs.
#include <algorithm>

#include "core/has_cuda.hpp"
#include "families/add.hpp"
#include "families/families.hpp"
#include "families/gemm/gemm_cases.hpp"
#include "families/gemm/gemm_mma.hpp"

namespace samebits::contract {
namespace {

constexpr const char* kRagged = "m40_n328_k1000";
constexpr const char* kWithBias = "m63_n127_k127";

// `first` is a multiple of the scale block.
Fp8Gemm part_of_k(Fp8Gemm op, std::int64_t first, std::int64_t count) {
  for (TensorView* operand : {&op.a, &op.b}) *operand = operand->slice(1, first, count);
  for (TensorView* scale : {&op.a_scale, &op.b_scale})
    *scale = scale->slice(1, first / kFp8Block, fp8_blocks(count));
  return op;
}

DenseGemm part_of_k(DenseGemm op, std::int64_t first, std::int64_t count) {
  for (TensorView* operand : {&op.a, &op.b}) *operand = operand->slice(1, first, count);
  return op;
}

// Computes pieces of K by separate calls, and adds them into a total of `dtype`.
template <class Op>
void sum_pieces(Op op, std::int64_t length, DType dtype, Session& session) {
  const TensorView out = std::exchange(op.out, session.scratch(DType::f32, op.out.shape));
  const TensorView total = session.scratch(dtype, out.shape);
  fill_bytes(total, 0, session.stream());
  for (std::int64_t k = 0, depth = op.b.shape[1]; k < depth; k += length) {
    session.run(part_of_k(op, k, std::min(length, depth - k)));
    add(total, op.out, k + length < depth ? total : out, session);
  }
}

template <class Op>
void split_in_two(Op op, Session& session) {
  sum_pieces(op, ceil_div(fp8_blocks(op.b.shape[1]), 2) * kFp8Block, DType::f32, session);
}

template <class Op>
void split_for_few_rows(Op op, Session& session) {
  op.a.shape[0] <= 16 ? split_in_two(op, session) : session.run(op);
}

template <class Op>
void split_on_few_sms(Op op, Session& session) {
  session.max_sms() > 0 ? split_in_two(op, session) : session.run(op);
}

void total_in_f16(DenseGemm op, Session& session) { sum_pieces(op, 128, DType::f16, session); }

// An epilogue has one pair of scales for all of K: here the last block's.
void scale_in_epilogue(Fp8Gemm op, Session& session) {
  for (TensorView* scale : {&op.a_scale, &op.b_scale}) {
    const std::int64_t blocks = scale->shape[1];
    const TensorView last = scale->slice(1, blocks - 1, 1);
    *scale = session.scratch(DType::f32, scale->shape);
    for (std::int64_t block = 0; block < blocks; ++block) session.copy(last, scale->slice(1, block, 1));
  }
  op.constant_weights = false;
  session.run(op);
}

void floor_block_count(Fp8Gemm op, Session& session) {
  session.run(part_of_k(op, 0, op.b.shape[1] / kFp8Block * kFp8Block));
}

void scale_row_of_tile(Fp8Gemm op, Session& session) {
  constexpr std::int64_t kTileColumns = 96;
  for (std::int64_t first = 0; first < op.b.shape[0]; first += kTileColumns) {
    const std::int64_t count = std::min(kTileColumns, op.b.shape[0] - first);
    session.run(Fp8Gemm{op.a, op.a_scale, op.b.slice(0, first, count),
                        op.b_scale.slice(0, first / kFp8Block, 1), op.out.slice(1, first, count)});
  }
}

void drop_bias(DenseGemm op, Session& session) {
  op.bias.reset();
  session.run(op);
}

void skip_last_column(DenseGemm op, Session& session) {
  const std::int64_t columns = op.b.shape[0] - 1;
  session.run(DenseGemm{op.a, op.b.slice(0, 0, columns), op.out.slice(1, 0, columns)});
}

template <class Op>
void by_mma_sync([[maybe_unused]] Op op, [[maybe_unused]] Session& session) {
  if constexpr (kHasCuda) launch_mma_gemm(gemm::problem_of(op), session.stream());
}

}  // namespace

Spec fp8_gemm_spec() {
  Spec spec{Fp8Gemm::kName,
            gemm_cases(true),
            {{"scales applied in the epilogue", Gate::accuracy, kRagged, scale_in_epilogue},
             {"floor for ceiling in the count of K blocks", Gate::accuracy, kRagged, floor_block_count},
             {"the scale row taken from the tile", Gate::accuracy, kRagged, scale_row_of_tile},
             {"K split in two", Gate::bits, kRagged, split_in_two<Fp8Gemm>},
             {"a twin with K split in two", Gate::hashes, kRagged, split_in_two<Fp8Gemm>},
             {"K split for up to 16 rows", Gate::invariance, kRagged, split_for_few_rows<Fp8Gemm>},
             {"mma.sync for wgmma", Gate::bits, kRagged, by_mma_sync<Fp8Gemm>, true}}};
  spec.products = Products::fp8;
  return spec;
}

Spec dense_gemm_spec() {
  Spec spec{DenseGemm::kName,
            gemm_cases(false),
            {{"K split in two", Gate::bits, kRagged, split_in_two<DenseGemm>},
             {"a total kept in f16", Gate::accuracy, kRagged, total_in_f16},
             {"the bias dropped", Gate::bits, kWithBias, drop_bias},
             {"K split on fewer SMs", Gate::invariance, kRagged, split_on_few_sms<DenseGemm>},
             {"the last column unwritten", Gate::memory, kRagged, skip_last_column}},
            {{"one warp of mma.sync for each tile", "tile_", by_mma_sync<DenseGemm>, true}}};
  spec.products = Products::sixteen_bit;
  return spec;
}

}  // namespace samebits::contract
