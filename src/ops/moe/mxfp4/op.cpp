#include "ops/moe/mxfp4/op.hpp"

#include <array>
#include <string>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/parallel.hpp"
#include "numerics/e2m1.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/moe/stacked/op.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

void check_projection(Checker& check, const MoeTokens& tokens, const std::string& name,
                      const Mxfp4Weights& weights, const Dims& shape) {
  const std::string codes = name + ".codes";
  const std::string scales = name + ".scales";
  check.tensor(codes, weights.codes).dtype(DType::u8);
  gemm::check_weight_stack(check, codes, weights.codes, with_last(shape, shape[2] / 2));
  moe::check_unwritten(check, tokens, codes, weights.codes);
  check.tensor(scales, weights.scales).dtype(DType::u8);
  gemm::check_stack(check, scales, weights.scales, with_last(shape, shape[2] / kMxfp4Block));
  moe::check_unwritten(check, tokens, scales, weights.scales);
}

// [1, N, K]
Tensor widened(const Mxfp4Weights& weights, int expert, DType dtype) {
  const Matrix codes = gemm::as_stack(weights.codes)[expert];
  const Matrix scales = gemm::as_stack(weights.scales)[expert];
  Tensor wide(dtype, {1, codes.rows, 2 * codes.columns});
  parallel_for(codes.rows, rows_per_piece(codes.columns), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      std::uint16_t* out = wide.as<std::uint16_t>() + row * 2 * codes.columns;
      for (std::int64_t block = 0; block < scales.columns; ++block) {
        std::array<std::uint16_t, 16> values{};
        for (std::uint32_t code = 0; code < values.size(); ++code)
          store_float(values.data(), dtype, code, widen_e2m1(code) * widen(scales.row<E8m0>(row)[block]));
        for (const std::uint8_t pair :
             std::span(codes.row<std::uint8_t>(row) + block * kMxfp4Block / 2, kMxfp4Block / 2)) {
          *out++ = values[pair % 16];
          *out++ = values[pair / 16];
        }
      }
    }
  });
  return wide;
}

}  // namespace

template <>
struct OpTraits<Mxfp4Moe> {
  static Device check(const Mxfp4Moe& op) {
    constexpr std::int64_t kMaxWidth = 1 << 20;
    Checker check(Mxfp4Moe::kName);
    check.tensor("gate.codes", op.gate.codes).rank(3);
    const moe::Sizes sizes = mxfp4::sizes_of(op);
    const auto& [experts, hidden, intermediate, pieces] = sizes;
    for (const std::int64_t size : {hidden, intermediate})
      check.require(size > 0 && size % kMxfp4Block == 0 && size <= kMaxWidth,
                    "H and I must be multiples of {} up to {}, not {}", kMxfp4Block, kMaxWidth, size);
    moe::check_tokens(check, op.tokens, sizes);
    check.tensor("x", op.tokens.x).dtype(kHalfTypes);
    check_projection(check, op.tokens, "gate", op.gate, {experts, intermediate, hidden});
    check_projection(check, op.tokens, "up", op.up, {experts, intermediate, hidden});
    check_projection(check, op.tokens, "down", op.down, {experts, hidden, intermediate});
    return check.device();
  }

  static bool is_empty(const Mxfp4Moe& op) { return op.tokens.out.elements() == 0; }

  static void twin(const Mxfp4Moe& op) {
    const moe::Sizes sizes = mxfp4::sizes_of(op);
    const auto linear = [&](int expert, moe::Projection which, const TensorView& x, const TensorView& out) {
      const Mxfp4Weights& weights =
          *std::array{&op.gate, &op.up, &op.down}.at(static_cast<std::size_t>(which));
      moe::project({widened(weights, expert, op.tokens.x.dtype)}, 0, false, x, out);
    };
    moe::run_twin(moe::call_of(op.tokens, sizes), {[&](int) { return sizes.intermediate; }, linear});
  }

  static auto kernels() { return mxfp4::kernels(); }
  static TuningKey key(const Mxfp4Moe& op) {
    return moe::key_of(Mxfp4Moe::kName, op.tokens, mxfp4::sizes_of(op));
  }
  // Short blocks read an expert again for each 16 of its rows.
  static std::string_view choose(const Mxfp4Moe& op) {
    return op.tokens.ids.elements() <= 16 * mxfp4::sizes_of(op).experts ? mxfp4::kShort : mxfp4::kTall;
  }
};

SAMEBITS_DEFINE_OP(Mxfp4Moe);

}  // namespace samebits
