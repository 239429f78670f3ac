// Checks and dispatch of the EXL3 decode and linear layers.
#include "ops/gemm/exl3/op.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/gemm/exl3/fused.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/swiglu.hpp"
#include "ops/gemm/exl3/trellis.hpp"
#include "ops/rowwise/activation/op.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits::exl3 {
namespace {

constexpr std::int64_t kMaxRowStride = 1 << 29;  // Four rows of tiles span 32 bits of bytes.

}  // namespace

Sizes check_trellis(Checker& check, const TensorView& trellis, Exl3Codebook codebook) {
  const Argument argument = check.tensor("trellis", trellis).dtype(DType::i16).rank(3);
  check.require(codebook <= Exl3Codebook::mul1, "there is no codebook {}", static_cast<int>(codebook));
  const Dims& shape = trellis.shape;
  const auto is_size = [](std::int64_t tiles) {
    return tiles > 0 && tiles <= kMaxSize / kTileSize && tiles * kTileSize % kHadamardSize == 0;
  };
  check.require(is_size(shape[0]) && is_size(shape[1]),
                "trellis has shape {}, but K and N, 16 times its first two sizes, must be multiples of 128 "
                "from 128 to {}",
                to_string(shape), kMaxSize);
  check.require(is_valid_record(shape[2], codebook), "trellis has shape {}, but its last size must be {}",
                to_string(shape), kValidRecords);
  check.require(trellis.strides[2] == 1 && trellis.strides[1] == shape[2],
                "trellis must be contiguous in its last two axes, but shape {} has strides {}",
                to_string(shape), to_string(trellis.strides));
  check.require(trellis.strides[0] < kMaxRowStride, "trellis must have a first stride under {}, not {}",
                kMaxRowStride, trellis.strides[0]);
  if (trellis.device.is_cuda()) argument.aligned(kGpuAlignment);
  return {shape[0] * kTileSize, shape[1] * kTileSize};
}

void check_scales(Checker& check, std::string_view name, const TensorView& scales, std::int64_t size) {
  const Argument argument = check.tensor(name, scales).dtype(DType::f16).shape({size}).packed();
  if (scales.device.is_cuda()) argument.aligned(kGpuAlignment);
}

Argument check_activations(Checker& check, std::string_view name, const TensorView& view,
                           std::int64_t padded) {
  const Argument argument = check.tensor(name, view).dtype(kFloatTypes).matrix();
  check.require(round_up(view.shape[-1], kHadamardSize) == padded,
                "{} must have from {} to {} columns for this trellis, not {}", name,
                padded - kHadamardSize + 1, padded, view.shape[-1]);
  return argument;
}

}  // namespace samebits::exl3

namespace samebits {

extern template Plan run(const SwiGlu&, const Launch&);
namespace {

constexpr int kMaxInputExponent = 32;

}  // namespace

template <>
struct OpTraits<Exl3Decode> {
  static Device check(const Exl3Decode& op) {
    Checker check(Exl3Decode::kName);
    const auto [k, n] = exl3::check_trellis(check, op.trellis, op.codebook);
    check.tensor("out", op.out).dtype(DType::f16).shape({k, n}).matrix().apart_from("trellis", op.trellis);
    return check.device();
  }
  static bool is_empty(const Exl3Decode& /*op*/) { return false; }
  static void twin(const Exl3Decode& op) { exl3::decode_twin(op); }
  static auto kernels() { return exl3::decode_variants(); }
};

template <>
struct OpTraits<Exl3Linear> {
  static Device check(const Exl3Linear& op) {
    Checker check(Exl3Linear::kName);
    const auto [k, n] = exl3::check_trellis(check, op.trellis, op.codebook);
    exl3::check_scales(check, "suh", op.suh, k);
    exl3::check_scales(check, "svh", op.svh, n);
    check.require(op.input_exponent >= -kMaxInputExponent && op.input_exponent <= kMaxInputExponent,
                  "input_exponent must be from -{0} to {0}, not {1}", kMaxInputExponent, op.input_exponent);
    exl3::check_activations(check, "x", op.x, k);
    const Argument out = exl3::check_activations(check, "out", op.out, n);
    out.shape(with_last(op.x.shape, op.out.shape[-1]))
        .apart_from("x", op.x)
        .apart_from("trellis", op.trellis)
        .apart_from("suh", op.suh)
        .apart_from("svh", op.svh);
    if (op.bias) {
      check.tensor("bias", *op.bias).dtype(kFloatTypes).shape({n}).packed();
      out.apart_from("bias", *op.bias);
    }
    return check.device();
  }
  static bool is_empty(const Exl3Linear& op) { return op.out.elements() == 0; }
  static void twin(const Exl3Linear& op) { exl3::linear_twin(op); }
  static auto kernels() { return exl3::linear_variants(); }
  // All widths and codebooks share an entry.
  static TuningKey key(const Exl3Linear& op) {
    return {Exl3Linear::kName, leading_rows(op.x), {{{"n", op.svh.shape[0]}, {"k", op.suh.shape[0]}}}};
  }
};

SAMEBITS_DEFINE_OP(Exl3Decode);
SAMEBITS_DEFINE_OP(Exl3Linear);

template <>
struct OpTraits<Exl3Linears> {
  static Device check(const Exl3Linears& op) {
    Checker check(Exl3Linears::kName);
    check.require(!op.layers.empty() && op.layers.size() <= Exl3Linears::kMaxLayers,
                  "there must be 1 to {} layers, not {}", Exl3Linears::kMaxLayers, op.layers.size());
    for (const Exl3Linear& layer : op.layers) {
      plan(layer);
      check.tensor("x", layer.x).shape(op.layers.front().x.shape);
      for (const Exl3Linear& other : op.layers) {
        if (&other == &layer) continue;
        const Argument out = check.tensor("out", layer.out);
        out.apart_from("another layer's out", other.out).apart_from("another layer's x", other.x);
        for (const TensorView& weights :
             {other.trellis, other.suh, other.svh, other.bias.value_or(other.svh)})
          out.apart_from("another layer's weights", weights);
      }
    }
    return check.device();
  }
  static bool is_empty(const Exl3Linears& op) { return op.layers.front().out.elements() == 0; }
  static void twin(const Exl3Linears& op) {
    for (const Exl3Linear& layer : op.layers) run(layer);
  }
  static auto kernels() { return exl3::linears_variants(); }
  static TuningKey key(const Exl3Linears& op) {
    std::int64_t columns = 0;
    for (const Exl3Linear& layer : op.layers) columns += layer.svh.shape[0];
    const Exl3Linear& first = op.layers.front();
    return {Exl3Linears::kName,
            leading_rows(first.x),
            {{{"n", columns}, {"k", first.suh.shape[0]}, {"layers", std::ssize(op.layers)}}}};
  }
};

SAMEBITS_DEFINE_OP(Exl3Linears);

template <>
struct OpTraits<Exl3SwiGlu> {
  static Device check(const Exl3SwiGlu& op) {
    Checker check(Exl3SwiGlu::kName);
    plan(op.gate);
    plan(op.up);
    check.tensor("gate.out", op.gate.out).dtype(kHalfTypes);
    check.tensor("up.x", op.up.x).shape(op.gate.x.shape);
    check.require(same_view(op.gate.out, op.up.out), "gate and up must name one output");
    check.require(leading_rows(op.gate.x) <= Exl3SwiGlu::kMaxRows, "there may be at most {} rows, not {}",
                  Exl3SwiGlu::kMaxRows, leading_rows(op.gate.x));
    check_activation(check, op.activation);
    return check.device();
  }
  static bool is_empty(const Exl3SwiGlu& op) { return op.gate.out.elements() == 0; }
  static void twin(const Exl3SwiGlu& op) {
    const Tensor ups(op.up.out.dtype, op.up.out.shape);
    Exl3Linear up = op.up;
    up.out = ups;
    run(op.gate);
    run(up);
    run(SwiGlu{.gate = op.gate.out, .up = ups, .out = op.gate.out, .activation = op.activation});
  }
  static auto kernels() { return exl3_swiglu_variants(); }
  static TuningKey key(const Exl3SwiGlu& op) { return OpTraits<Exl3Linears>::key({{op.gate, op.up}}); }
};

SAMEBITS_DEFINE_OP(Exl3SwiGlu);

template <>
struct OpTraits<FusedExl3Linear> {
  static Device check(const FusedExl3Linear& op) {
    Checker check(FusedExl3Linear::kName);
    plan(op.linear);
    const Argument out = check.tensor("out", op.linear.out);
    if (op.adds) out.dtype(DType::f32);
    if (op.up) {
      check.tensor("x", op.linear.x).dtype(kHalfTypes);
      check.tensor("up", *op.up).dtype(op.linear.x.dtype).shape(op.linear.x.shape).matrix();
      out.apart_from("up", *op.up);
      check_activation(check, op.activation);
    }
    return check.device();
  }
  static bool is_empty(const FusedExl3Linear& op) { return op.linear.out.elements() == 0; }
  static void twin(const FusedExl3Linear& op) {
    Exl3Linear linear = op.linear;
    const Tensor activated(linear.x.dtype, op.up ? linear.x.shape : Dims{0});
    if (op.up) {
      run(SwiGlu{.gate = linear.x, .up = *op.up, .out = activated, .activation = op.activation});
      linear.x = activated;
    }
    exl3::linear_twin(linear, op.adds);
  }
  static auto kernels() { return fused_exl3_linear_variants(); }
  static TuningKey key(const FusedExl3Linear& op) { return OpTraits<Exl3Linear>::key(op.linear); }
};

SAMEBITS_DEFINE_OP(FusedExl3Linear);

bool saves_launch(const Exl3SwiGlu& op) {
  if (leading_rows(op.gate.x) > Exl3SwiGlu::kMaxRows) return false;
  const Device device = op.gate.x.device;
  if constexpr (kHasCuda) {
    if (device.is_cuda())
      return detail::default_variant(Exl3Linears{{op.gate, op.up}}, kernel_set(device)) == plan(op).variant;
  }
  return !device.is_cuda();
}

}  // namespace samebits
