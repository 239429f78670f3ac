// The engine's collectives and its deal of experts, for samebits.distributed. A transport in Python moves the
// bytes.
#include <nanobind/stl/vector.h>

#include <numeric>
#include <optional>
#include <utility>

#include "allocation.hpp"
#include "bindings.hpp"
#include "core/refuse.hpp"
#include "core/workspace.hpp"
#include "runtime/deal.hpp"
#include "torch.hpp"

namespace samebits {
namespace {

TensorView view_of(nb::handle tensor, std::string_view name) {
  const std::optional<TensorView> view =
      torch::is_tensor(tensor) ? torch::borrow(tensor, name) : std::nullopt;
  if (!view) refuse("{} must be a tensor with strided memory", name);
  return *view;
}

std::optional<TensorView> view_if_any(nb::handle tensor, std::string_view name) {
  return tensor.is_none() ? std::nullopt : std::optional(view_of(tensor, name));
}

// For one call, on PyTorch's current stream and in its memory.
class ProcessGroup final : public Collectives {
 public:
  ProcessGroup(nb::handle transport, Device device)
      : Collectives(nb::cast<int>(transport.attr("rank")), nb::cast<int>(transport.attr("size"))),
        transport_(transport),
        device_(device) {}

 private:
  void execute(const AnyOp& any) override {
    const torch::Workspace workspace(device_, any.plan(any.op, {}).workspace_bytes);
    any.run(any.op, {.stream = torch::current_stream(device_), .workspace = workspace.bytes()});
  }

  TensorView in_transit(DType dtype, const Dims& shape) override {
    const std::span<std::byte> bytes = transit_.emplace(device_, shape.product() * size_of(dtype)).bytes();
    // Padding is sent too, and must not carry what the memory held before.
    fill_bytes(bytes_of(bytes.data(), bytes.size()), 0, torch::current_stream(device_));
    return TensorView::packed(bytes.data(), dtype, shape, device_);
  }
  void all_gather(const TensorView& all) override { transport_.attr("_all_gather")(lent(all)); }
  void all_to_all(const TensorView& sent, const TensorView& received) override {
    transport_.attr("_all_to_all")(lent(sent), lent(received));
  }

  [[nodiscard]] TensorView bytes_of(const void* data, std::size_t count) const {
    return TensorView::packed(data, DType::u8, {static_cast<std::int64_t>(count)}, device_);
  }
  [[nodiscard]] nb::object lent(const TensorView& packed) const {
    return torch::lend(bytes_of(packed.data, packed.span_bytes()), transport_);
  }

  nb::handle transport_;
  Device device_;
  std::optional<torch::Workspace> transit_;
};

void join_columns(nb::handle transport, nb::handle matrix, const std::vector<std::int64_t>& widths) {
  std::vector<std::int64_t> edges{0};
  std::partial_sum(widths.begin(), widths.end(), std::back_inserter(edges));
  const TensorView view = view_of(matrix, "matrix");
  ProcessGroup group(transport, view.device);
  if (std::ssize(widths) != group.ranks() || view.rank() != 2 || view.shape[1] != edges.back())
    refuse("the matrix must have the columns of {} ranks", group.ranks());
  group.join(Shares::at(std::move(edges)), view);
}

void deal_experts(nb::handle transport, int experts, nb::handle ids, nb::handle weights, nb::handle out,
                  nb::handle shared, nb::handle shared_gate, nb::handle own_ids, nb::handle routes,
                  const nb::callable& compute_routes) {
  const MoeTokens tokens{.ids = view_of(ids, "ids"),
                         .weights = view_of(weights, "weights"),
                         .out = view_of(out, "out"),
                         .shared = view_if_any(shared, "shared"),
                         .shared_gate = view_if_any(shared_gate, "shared_gate")};
  const Device device = tokens.out.device;
  ProcessGroup group(transport, device);
  Deal deal{.experts = experts, .own_ids = view_of(own_ids, "own_ids"), .routes = view_of(routes, "routes")};
  const Dims& shape = deal.routes.shape;
  const auto lay_out = [&](WorkspaceCursor cursor) {
    const auto take = [&](DType dtype, std::int64_t columns) {
      return TensorView::packed(cursor.take<float>(shape[0] * columns), dtype, {shape[0], columns}, device);
    };
    deal.rows = take(DType::i32, shape[1]);
    deal.weights = take(DType::f32, shape[1]);
    deal.padded =
        take(DType::f32, Deal::padded_columns(Deal::cuts_of(shape[2], group.ranks()).of(group.rank())));
    return cursor.bytes();
  };
  const torch::Workspace room(device, lay_out(WorkspaceCursor()));
  lay_out(WorkspaceCursor(room.bytes().data()));
  deal.run(group, tokens, [&] { compute_routes(); });
}

}  // namespace

void bind_process_group(nb::module_& module) {
  using nb::arg;
  module.def("join_columns", join_columns, arg("transport"), arg("matrix"), arg("widths"));
  module.def("deal_experts", deal_experts, arg("transport"), arg("experts"), arg("ids"), arg("weights"),
             arg("out"), arg("shared").none(), arg("shared_gate").none(), arg("own_ids"), arg("routes"),
             arg("compute_routes"));
  module.def(
      "share_edges",
      [](std::int64_t items, int ranks) { return Shares::for_each_rank(items, 1, ranks).edges(); },
      arg("items"), arg("ranks"));
}

}  // namespace samebits
