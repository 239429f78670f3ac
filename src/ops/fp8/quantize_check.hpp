#pragma once

#include "core/overlap_checker.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

inline void check_scale_count(const Checker& check, const TensorView& scale) {
  check.require(scale.elements() <= kMaxExtent, "scale has shape {}, past the limit of {} scales",
                to_string(scale.shape), kMaxExtent);
}

// The outputs of an op that ends by quantizing activations of this shape.
inline void check_quantized(OverlapChecker& check, const TensorView& q, const TensorView& scale,
                            const Dims& shape) {
  check.written("q", q).dtype(DType::e4m3).shape(shape).matrix();
  check.written("scale", scale).dtype(DType::f32).shape(with_last(shape, fp8_blocks(shape[-1]))).matrix();
  check_scale_count(check, scale);
}

}  // namespace samebits
