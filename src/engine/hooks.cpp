#include "engine/hooks.hpp"

#include <numeric>
#include <utility>
#include <vector>

#include "samebits/embedding.hpp"

namespace samebits {
namespace {

class Polling final : public Hook {
 public:
  explicit Polling(std::function<void()> poll) : poll_(std::move(poll)) {}
  void before_op() override { poll_(); }

 private:
  std::function<void()> poll_;
};

class Tracing final : public Hook {
 public:
  explicit Tracing(const TensorView& trace) : trace_(trace) {}

  void after_layer(Executor& execute, std::int64_t layer, const TensorView& residual) override {
    const std::int64_t width = residual.shape[1];
    execute.copy(residual, trace_.slice(0, 0, residual.shape[0]).slice(1, layer * width, width));
  }

 private:
  TensorView trace_;
};

class BatchRounding final : public Hook {
 public:
  BatchRounding(const Decoder& decoder, Storage& storage, std::int64_t rows)
      : layer_(decoder.sizes().layers / 2),
        rounded_(storage.aligned_rows(decoder.dtype(), {rows, decoder.sizes().hidden})) {
    std::vector<std::int32_t> numbers(rows);
    std::iota(numbers.begin(), numbers.end(), 0);
    row_numbers_ = storage.copy_of(TensorView::packed(numbers.data(), DType::i32, {rows}));
  }

  [[nodiscard]] bool meddles_with_outputs() const override { return true; }

  void on_layer_output(Executor& execute, std::int64_t layer, TensorView& output) override {
    const std::int64_t rows = output.shape[0];
    if (layer != layer_ || rows == 1) return;
    const TensorView exact = std::exchange(output, rounded_.slice(0, 0, rows));
    execute(Embedding{.ids = row_numbers_.slice(0, 0, rows), .table = exact, .out = output});
  }

 private:
  std::int64_t layer_;
  TensorView rounded_;
  TensorView row_numbers_;
};

class RouteOrder final : public Hook {
 public:
  RouteOrder(Storage& storage, std::int64_t rows)
      : ids_(storage.packed(DType::i32, {rows, kMaxExpertsPerToken})),
        weights_(storage.packed(DType::f32, {rows, kMaxExpertsPerToken})) {}

  void before_experts(Executor& execute, const Route& route, MoeTokens& tokens) override {
    execute(route);
    reverse(execute, tokens.ids, ids_);
    reverse(execute, tokens.weights, weights_);
  }

 private:
  static void reverse(const Executor& execute, TensorView& routes, const TensorView& room) {
    const std::int64_t count = routes.shape[1];
    const TensorView reversed = room.slice(0, 0, routes.shape[0]).slice(1, 0, count);
    for (std::int64_t slot = 0; slot < count; ++slot)
      execute.copy(routes.slice(1, slot, 1), reversed.slice(1, count - 1 - slot, 1));
    routes = reversed;
  }

  TensorView ids_;
  TensorView weights_;
};

}  // namespace

std::unique_ptr<Hook> polling(std::function<void()> poll) {
  return std::make_unique<Polling>(std::move(poll));
}

std::unique_ptr<Hook> tracing(const TensorView& trace) { return std::make_unique<Tracing>(trace); }

std::unique_ptr<Hook> planting(PlantedFault fault, const Decoder& decoder, Storage& storage,
                               std::int64_t rows) {
  if (fault == PlantedFault::batch_rounding) return std::make_unique<BatchRounding>(decoder, storage, rows);
  return std::make_unique<RouteOrder>(storage, rows);
}

}  // namespace samebits
