#include <algorithm>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/exl3/kernels.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits {

// Defined beside Exl3Linear's traits.
extern template Plan plan(const Exl3Linear&, const Launch&);
extern template Plan run(const Exl3Linear&, const Launch&);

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

}  // namespace samebits
