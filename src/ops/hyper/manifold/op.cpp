#include "ops/hyper/manifold/op.hpp"

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/rowwise/norm/op.hpp"

namespace samebits {

template <>
struct OpTraits<ManifoldMix> {
  static Device check(const ManifoldMix& op) {
    OverlapChecker check(ManifoldMix::kName);
    check.written("out", op.out).dtype(DType::f32).rank(2).matrix().aligned(16);
    const std::int64_t rows = op.out.shape[0];
    const std::int64_t width = op.out.shape[1];
    check.require(width > 0 && width % 8 == 0 && width <= kMaxNormWidth,
                  "H must be a positive multiple of 8 up to {}, not {}", kMaxNormWidth, width);
    check_head_rows(check, "streams", op.streams)
        .dtype(DType::f32)
        .shape({rows, kHyperStreams, width})
        .aligned(16);
    check.written("streams", op.streams);
    check.written("gates", op.gates).dtype(DType::f32).shape({rows, ManifoldMix::kGates}).matrix();
    if (op.y) check.read("y", *op.y).dtype(kFloatTypes).shape(op.out.shape).matrix().aligned(16);
    if (op.weights) {
      const auto& [projection, base, scale] = *op.weights;
      check.read("projection", projection).dtype(DType::f32).rank(2).matrix().aligned(16);
      const std::int64_t logits = projection.shape[0] == kHyperStreams ? kHyperStreams : manifold::kLogits;
      check.tensor("projection", projection).shape({logits, kHyperStreams * width});
      check.read("base", base).dtype(DType::f32).shape({logits}).packed();
      check.read("scale", scale).dtype(DType::f32).shape({logits == kHyperStreams ? 1 : 3}).packed();
    }
    check_epsilon(check, op.norm_epsilon);
    check_epsilon(check, op.epsilon);
    check.require(op.rounds >= 1 && op.rounds <= ManifoldMix::kMaxRounds,
                  "rounds must be from 1 to {}, not {}", ManifoldMix::kMaxRounds, op.rounds);
    return check.finish();
  }
  static bool is_empty(const ManifoldMix& op) { return op.out.shape[0] == 0; }
  static void twin(const ManifoldMix& op) { manifold::twin(op); }
  static auto kernels() { return manifold::kernels(); }
};

SAMEBITS_DEFINE_OP(ManifoldMix);

}  // namespace samebits
