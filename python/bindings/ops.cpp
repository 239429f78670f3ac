// Every public op on PyTorch's tensors. samebits/ops/_op.py is the other half.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "allocation.hpp"
#include "arguments.hpp"
#include "core/refuse.hpp"
#include "fp8_linear.hpp"
#include "ops/all_ops.hpp"
#include "parameters.hpp"
#include "torch.hpp"

namespace samebits {
namespace {

struct LastCall {
  std::string_view op;
  Plan plan;
};

thread_local std::optional<LastCall> last_call;

// An op's struct with its type erased, so that each op adds little code.
struct FilledOp {
  const void* op;
  Plan (*plan)(const void* op, const Launch& launch);
  Plan (*run)(const void* op, const Launch& launch);
};

// Calls use.operator()<Op>() for the op of that name, if Python may have it.
template <class Use>
void with_op_named(std::string_view name, const Use& use) {
#define SAMEBITS_TRY(Op, ...) \
  if (name == Op::kName) return use.template operator()<Op>();
  SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_TRY)
  SAMEBITS_TRY(Fp8Linear)
#undef SAMEBITS_TRY
  refuse("there is no public op {}", name);
}

class BoundOp {
 public:
  // `names` are those of the struct's values, of the variant, and of the numerics version if the op has
  // several; `written` lists places among them.
  BoundOp(std::string_view name, std::vector<std::string> names, std::vector<std::size_t> written)
      : names_(std::move(names)), written_(std::move(written)) {
    with_op_named(name, [&]<class Op>() { bind_to(Op::kName, kValueCount<Op>, &BoundOp::call_as<Op>); });
  }

  // Does nothing and returns false if the call needs PyTorch's dispatcher, unless it came from there.
  bool call(const nb::tuple& values, bool dispatched) {
    if (!dispatched && torch::is_watched()) return false;
    if (values.size() != names_.size()) refuse("{}: takes {} arguments", name_, names_.size());
    Arguments arguments(names_, {PySequence_Fast_ITEMS(values.ptr()), values.size()});
    if (dispatched) arguments.take_subclasses();
    if (!(this->*call_)(arguments)) {
      if (!dispatched) return false;
      refuse("{}: {} must be a strided tensor on the CPU or a CUDA GPU", name_, arguments.unreadable());
    }
    mark_written(values);
    return true;
  }

 private:
  using Call = bool (BoundOp::*)(Arguments&);

  struct Planned {
    std::uint64_t form = 0;
    std::size_t workspace_bytes = 0;
  };

  void bind_to(std::string_view name, std::size_t values, Call caller) {
    takes_numerics_ = names_.size() == values + 2;
    if (!takes_numerics_ && names_.size() != values + 1)
      refuse("{} takes {} values and a variant", name, values);
    name_ = name;
    call_ = caller;
  }

  template <class Op>
  bool call_as(Arguments& arguments) {
    Op op;
    try {
      arguments.read(op);
    } catch (const InvalidArgument& error) {
      refuse_named(error);
    }
    return launch(
        {.op = &op,
         .plan = [](const void* any, const Launch& how) { return plan(*static_cast<const Op*>(any), how); },
         .run = [](const void* any, const Launch& how) { return run(*static_cast<const Op*>(any), how); }},
        arguments);
  }

  [[noreturn]] void refuse_named(const InvalidArgument& error) const {
    refuse("{}: {}", name_, error.what());
  }

  bool launch(const FilledOp& filled, Arguments& arguments) {
    std::optional<std::string_view> variant;
    arguments.read(variant);
    std::optional<int> numerics;
    if (takes_numerics_) arguments.read(numerics);
    if (!arguments.unreadable().empty()) return false;
    const Device device = arguments.device();
    const Launch how{.stream = torch::current_stream(device),
                     .variant = variant.value_or(""),
                     .numerics = numerics.value_or(kNumericsVersion)};
    // Planning repeats the op's checks, so a call of a known form skips it. Only a size is remembered, and
    // the op refuses one that is too small before it launches anything.
    Planned& known = planned_.at(arguments.form() % planned_.size());
    if (known.form == arguments.form()) {
      try {
        run_with(filled, how, device, known.workspace_bytes);
        return true;
      } catch (const InvalidArgument&) {  // NOLINT(bugprone-empty-catch): for any other cause, planning
                                          // throws too.
      }
    }
    const std::size_t bytes = filled.plan(filled.op, how).workspace_bytes;
    known = {arguments.form(), bytes};
    run_with(filled, how, device, bytes);
    return true;
  }

  void run_with(const FilledOp& filled, Launch how, Device device, std::size_t workspace_bytes) const {
    const torch::Workspace workspace(device, workspace_bytes);
    how.workspace = workspace.bytes();
    std::optional<nb::gil_scoped_release> unlocked;
    if (!device.is_cuda()) unlocked.emplace();
    last_call = {name_, filled.run(filled.op, how)};
  }

  void mark_written(const nb::tuple& values) const {
    nb::list tensors;
    for (const std::size_t place : written_) {
      const nb::handle value = values[place];
      if (torch::is_tensor(value)) {
        tensors.append(value);
      } else if (!value.is_none()) {
        tensors.extend(value);
      }
    }
    torch::mark_written(tensors);
  }

  std::string_view name_;
  std::vector<std::string> names_;
  std::vector<std::size_t> written_;
  Call call_ = nullptr;
  bool takes_numerics_ = false;
  std::array<Planned, 64> planned_{};
};

nb::list op_parameters(std::string_view name) {
  Parameters parameters;
  with_op_named(name, [&]<class Op>() { parameters.add(Op{}, {}); });
  return parameters.list();
}

nb::object describe_last_call() {
  if (!last_call) return nb::none();
  const Plan& ran = last_call->plan;
  return nb::make_tuple(last_call->op, to_string(ran.device), ran.variant, ran.workspace_bytes);
}

}  // namespace

void bind_ops(nb::module_& module) {
#define SAMEBITS_NAME(Op, name, ...) #name,
  using Names = std::vector<std::string_view>;
  module.attr("PUBLIC_OP_NAMES") = Names{SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_NAME)};
  module.attr("OP_NAMES") =
      Names{SAMEBITS_FOR_EACH_PUBLIC_OP(SAMEBITS_NAME) SAMEBITS_FOR_EACH_INTERNAL_OP(SAMEBITS_NAME)};
#undef SAMEBITS_NAME
  module.def("op_parameters", op_parameters);
  nb::class_<BoundOp>(module, "BoundOp")
      .def(nb::init<std::string_view, std::vector<std::string>, std::vector<std::size_t>>())
      .def("call", &BoundOp::call);
  module.def("last_call", describe_last_call);
}

}  // namespace samebits
