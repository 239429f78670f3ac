#include "ops/moe/exl3/op.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/gemm/exl3/op.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/trellis.hpp"

namespace samebits {
namespace {

using exl3_moe::kProjections;

void check_experts(Checker& check, const Exl3ExpertViews& experts) {
  const auto tensor = [&](std::string_view name, const TensorView& view, DType dtype, int rank) {
    const Argument argument = check.tensor(name, view).dtype(dtype).rank(rank).packed();
    return argument.aligned(exl3::kGpuAlignment);
  };
  tensor("trellises", experts.trellises, DType::i16, 1);
  const Argument table = tensor("table", experts.table, DType::i32, 3);
  const std::int64_t count = experts.table.shape[0];
  table.shape({count, kProjections, 4});
  const auto scales = [&](std::string_view name, const TensorView& view) {
    const Argument argument = tensor(name, view, DType::f16, 3);
    const std::int64_t size = view.shape[2];
    argument.shape({count, kProjections, size});
    check.require(size > 0 && size <= exl3::kMaxSize && size % exl3::kHadamardSize == 0,
                  "{} must have a last size that is a multiple of 128 from 128 to {}, not {}", name,
                  exl3::kMaxSize, size);
    return size;
  };
  const std::int64_t hidden = scales("hidden_scales", experts.hidden_scales);
  const std::int64_t intermediate = scales("intermediate_scales", experts.intermediate_scales);
  if (experts.bias) tensor("bias", *experts.bias, DType::f32, 2).shape({count, 2 * intermediate + hidden});
  check.require(experts.codebook <= Exl3Codebook::mul1, "there is no codebook {}",
                static_cast<int>(experts.codebook));
  check.require(experts.pieces >= 1 && experts.pieces <= moe::kMaxPieces && count % experts.pieces == 0,
                "pieces must be from 1 to {} and divide the table's {} rows, not {}", moe::kMaxPieces, count,
                experts.pieces);
  check.require(experts.max_half_bits >= 2 && experts.max_half_bits <= 16,
                "max_half_bits must be from 2 to 16, not {}", experts.max_half_bits);
}

}  // namespace

template <>
struct OpTraits<Exl3Moe> {
  static Device check(const Exl3Moe& op) {
    Checker check(Exl3Moe::kName);
    const auto& [tokens, experts] = op;
    check_experts(check, experts);
    const std::int64_t hidden = experts.hidden_scales.shape[2];
    exl3::check_activations(check, "x", tokens.x, hidden);
    const moe::Sizes sizes = exl3_moe::sizes_of(op);
    moe::check_tokens(check, tokens, sizes);
    moe::check_unwritten(check, tokens, "trellises", experts.trellises);
    moe::check_unwritten(check, tokens, "table", experts.table);
    moe::check_unwritten(check, tokens, "hidden_scales", experts.hidden_scales);
    moe::check_unwritten(check, tokens, "intermediate_scales", experts.intermediate_scales);
    if (experts.bias) moe::check_unwritten(check, tokens, "bias", *experts.bias);

    const std::int64_t routes = moe::call_of(tokens, sizes).routes();
    const std::int64_t widest = std::max(hidden, 2 * sizes.intermediate);
    constexpr std::int64_t kMaxValues = std::int64_t{1} << 35;  // Kernels count their blocks in 32 bits.
    check.require(routes * widest <= kMaxValues,
                  "{} routes of {} values are over {} at once: lower the capacity", routes, widest,
                  kMaxValues);
    return check.device();
  }
  static bool is_empty(const Exl3Moe& op) { return op.tokens.out.elements() == 0; }
  static void twin(const Exl3Moe& op) { exl3_moe::run_twin(op); }
  static auto kernels() { return exl3_moe::kernel_variants(); }
  // All widths and codebooks share an entry.
  static TuningKey key(const Exl3Moe& op) {
    return moe::key_of(Exl3Moe::kName, op.tokens, exl3_moe::sizes_of(op));
  }
};

SAMEBITS_DEFINE_OP(Exl3Moe);

}  // namespace samebits
