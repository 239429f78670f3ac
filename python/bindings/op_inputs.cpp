// The host functions that prepare what ops read.
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "arguments.hpp"
#include "core/refuse.hpp"
#include "samebits/exl3_experts.hpp"
#include "samebits/rope.hpp"
#include "samebits/sparse_attention.hpp"
#include "torch.hpp"

namespace samebits {
namespace {

template <class Value>
Value read_values(const std::vector<std::string>& names, const nb::tuple& values) {
  if (values.size() != kValueCount<Value>) refuse("expected {} values", kValueCount<Value>);
  Arguments arguments(names, {PySequence_Fast_ITEMS(values.ptr()), values.size()});
  arguments.take_subclasses();
  Value value{};
  arguments.read(value);
  if (!arguments.unreadable().empty())
    refuse("{} must be a strided tensor with data", arguments.unreadable());
  return value;
}

template <class Owner>
nb::capsule give_to_python(Owner owner) {
  return {new Owner(std::move(owner)), [](void* kept) noexcept { delete static_cast<Owner*>(kept); }};
}

nb::object to_torch(Tensor tensor) {
  const TensorView view = tensor.view();
  return torch::lend(view, give_to_python(std::move(tensor)));
}

nb::object rope_table(const nb::args& values) {
  const auto config = read_values<RopeConfig>(
      {"positions", "rotary_size", "theta", "factor", "low_frequency_factor", "high_frequency_factor",
       "original_positions", "factor", "original_positions", "beta_fast", "beta_slow", "attention_factor"},
      values);
  Tensor table;
  {
    const nb::gil_scoped_release unlocked;
    table = make_rope_table(config);
  }
  return to_torch(std::move(table));
}

nb::tuple gather_exl3_experts(const nb::list& layers, int pieces) {
  const std::vector<std::string> names{"trellis", "suh", "svh", "codebook", "bias"};
  std::vector<Exl3Expert> experts(layers.size() / 3);
  std::size_t next = 0;
  for (Exl3Expert& expert : experts) {
    for_each_field(expert, [&](Exl3Layer& layer) {
      layer = read_values<Exl3Layer>(names, nb::cast<nb::tuple>(layers[next++]));
    });
  }
  Exl3Experts gathered = [&] {
    const nb::gil_scoped_release unlocked;
    return Exl3Experts(experts, Device::cpu(), pieces);
  }();
  const Exl3ExpertViews views = gathered.views();
  const nb::capsule owner = give_to_python(std::move(gathered));
  const auto lend = [&](const TensorView& view) { return torch::lend(view, owner); };
  return nb::make_tuple(lend(views.trellises), lend(views.table), lend(views.hidden_scales),
                        lend(views.intermediate_scales), views.bias ? lend(*views.bias) : nb::none(),
                        views.max_half_bits);
}

}  // namespace

void bind_op_inputs(nb::module_& module) {
  module.def("make_rope_table", rope_table);
  module.def("gather_exl3_experts", gather_exl3_experts);
  module.def("exl3_input_exponent", [](const nb::args& values) {
    return exl3_input_exponent(read_values<TensorView>({"suh"}, values));
  });
  module.def("exl3_unpack_signs", [](const nb::args& values) {
    return to_torch(exl3_unpack_signs(read_values<TensorView>({"packed"}, values)));
  });
  module.def("attention_segments", attention_segments);
  module.def("attention_segment_start", attention_segment_start);
}

}  // namespace samebits
