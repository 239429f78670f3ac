#include "models/feed_forward.hpp"

#include <utility>
#include <vector>

#include "models/weight_loader.hpp"
#include "samebits/activation.hpp"
#include "samebits/fused.hpp"
#include "samebits/router.hpp"

namespace samebits {
namespace {

// PlantedFault::route_order.
void reverse_routes(const Executor& execute, const TensorView& room, MoeTokens& tokens) {
  const std::int64_t routes = tokens.ids.shape[1];
  std::int64_t first = 0;
  for (TensorView* view : {&tokens.ids, &tokens.weights}) {
    TensorView reversed = room.slice(1, std::exchange(first, routes), routes);
    reversed.dtype = view->dtype;
    for (std::int64_t slot = 0; slot < routes; ++slot)
      execute.copy(view->slice(1, slot, 1), reversed.slice(1, routes - 1 - slot, 1));
    *view = reversed;
  }
}

}  // namespace

FeedForward::Mlp FeedForward::Mlp::load(WeightLoader& loader, const std::string& module,
                                        const DecoderConfig& config, std::int64_t intermediate) {
  return {.gate_up = loader.linear({{module + ".gate_proj", intermediate, config.mlp_bias},
                                    {module + ".up_proj", intermediate, config.mlp_bias}},
                                   config.hidden),
          .down = loader.linear({{module + ".down_proj", config.hidden, config.mlp_bias}}, intermediate),
          .intermediate = intermediate};
}

void FeedForward::Mlp::apply(Executor& execute, const Activations& x, const TensorView& projected,
                             const TensorView& out) const {
  const TensorView gate = projected.slice(1, 0, intermediate);
  const TensorView up = projected.slice(1, intermediate, intermediate);
  gate_up.multiply(execute, x.normed, projected, x.fp8);
  // It is one projection, so it reads one form.
  if (down.has_fp8()) {
    execute(SwiGluQuantize{
        .gate = gate, .up = up, .q = x.fp8.values(gate), .scale = x.fp8.scales(gate), .ue8m0 = down.ue8m0});
  } else {
    execute(SwiGlu{.gate = gate, .up = up, .out = gate});
  }
  down.multiply(execute, gate, out, x.fp8);
}

FeedForward::FeedForward(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                         std::int64_t layer)
    : hidden_(config.hidden) {
  const MixtureConfig& mixture = config.mixture;
  if (!mixture.is_sparse(layer)) {
    mlp_ = Mlp::load(loader, module, config, config.intermediate);
    return;
  }
  std::vector<WeightLoader::Module> gates{
      {.name = module + ".gate", .outputs = mixture.experts, .as_stored = true}};
  if (mixture.shared_intermediate > 0) {
    mlp_ = Mlp::load(loader, module + ".shared_expert", config, mixture.shared_intermediate);
    gates.push_back({.name = module + ".shared_expert_gate", .outputs = 1, .as_stored = true});
  }
  // The router is not quantized: it is small, and its errors change which experts run.
  mixture_ = {
      .router = loader.linear(gates, config.hidden),
      .experts = loader.experts(module + ".experts", {mixture.experts, config.hidden, mixture.intermediate}),
      .count = mixture.experts,
      .renormalize = mixture.renormalize};
}

FeedForward::Buffers FeedForward::take_buffers(Scratch& scratch, DType dtype) const {
  return {.gate_up = scratch.take(dtype, mlp_ ? 2 * mlp_->intermediate : 0),
          .shared = scratch.take(DType::f32, mlp_ && mixture_ ? hidden_ : 0)};
}

Needs FeedForward::needs(Scratch scratch, DType dtype) const {
  take_buffers(scratch, dtype);
  return (mlp_ ? Needs::of(scratch, {&mlp_->gate_up, &mlp_->down}) : Needs{}) |
         (mixture_ ? Needs::of(scratch, {&mixture_->router}) : Needs{});
}

InputForms FeedForward::reads() const {
  const InputForms of_mlp = mlp_ ? mlp_->gate_up.reads() : InputForms{};
  // Experts quantize as they gather.
  return mixture_ ? of_mlp | mixture_->router.reads() | InputForms{.plain = true} : of_mlp;
}

void FeedForward::apply(Executor& execute, const Activations& x) const {
  Scratch scratch = x.scratch();
  const auto [gate_up, shared] = take_buffers(scratch, x.normed.dtype);
  // The router comes first: the MLP overwrites the quantized input.
  if (mixture_) mixture_->router.multiply(execute, x.normed, x.router_logits, x.fp8);
  if (mlp_) mlp_->apply(execute, x, gate_up, mixture_ ? shared : x.delta);
  if (!mixture_) return;
  const Mixture& mixture = *mixture_;
  execute(Route{.logits = x.router_logits.slice(1, 0, mixture.count),
                .weights = x.expert_weights,
                .ids = x.expert_ids,
                .renormalize = mixture.renormalize});
  MoeTokens tokens{.x = x.normed, .ids = x.expert_ids, .weights = x.expert_weights, .out = x.delta};
  if (x.reversed_routes.elements() > 0) reverse_routes(execute, x.reversed_routes, tokens);
  if (mlp_) {
    tokens.shared = shared;
    tokens.shared_gate = x.router_logits.slice(1, mixture.count, 1);
  }
  mixture.experts.apply(execute, tokens);
}

}  // namespace samebits
