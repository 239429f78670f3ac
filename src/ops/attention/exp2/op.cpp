#include "ops/attention/exp2/op.hpp"

#include <array>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/parallel.hpp"

namespace samebits {

template <>
struct OpTraits<HardwareExp2> {
  static Device check(const HardwareExp2& op) {
    Checker check(HardwareExp2::kName);
    check.tensor("x", op.x).dtype(DType::f32).rank(2).matrix();
    check.tensor("out", op.out)
        .dtype(std::array{DType::bf16, DType::f16})
        .shape(op.x.shape)
        .matrix()
        .apart_from("x", op.x);
    return check.device();
  }
  static bool is_empty(const HardwareExp2& op) { return op.out.elements() == 0; }
  static void twin(const HardwareExp2& op) {
    const Matrix x = as_matrix(op.x);
    const Matrix out = as_matrix(op.out);
    parallel_for(x.rows, 1, [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        for (std::int64_t column = 0; column < x.columns; ++column) store_exp2(x, out, row, column);
      }
    });
  }
  static auto kernels() { return hardware_exp2_kernels(); }
};

SAMEBITS_DEFINE_OP(HardwareExp2);

}  // namespace samebits
