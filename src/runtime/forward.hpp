// One pass of a batch through a model, as its layers see it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/storage.hpp"
#include "formats/input.hpp"
#include "runtime/batch.hpp"
#include "runtime/executor.hpp"
#include "runtime/layout.hpp"
#include "runtime/model_cache.hpp"

namespace samebits {

struct ModelSizes {
  std::int64_t layers = 0;
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t context_limit = 0;
  std::int64_t streams = 1;  // Of the residual, each as wide as `hidden`.
};

// The buffers of a layout, for passes of up to so many rows.
class Activations {
 public:
  // Unless it `keeps_blocks`, the layers take turns with one layer's columns of kChosenBlocks.
  Activations(const Layout& layout, const ModelSizes& sizes, DType dtype, Device device, std::int64_t rows,
              bool keeps_blocks = false);

  // One that the engine knows by name. It has no columns if no layer has declared it.
  [[nodiscard]] TensorView buffer(std::string_view name) const;
  // `plain` is [rows, K]. All inputs share the room for their other forms.
  [[nodiscard]] Input input(const TensorView& plain, InputForms forms) const;
  // After a pass: its rows as the output matrix takes them, and as the draft head with that layout does.
  [[nodiscard]] const TensorView& normed() const { return normed_; }
  [[nodiscard]] const TensorView& last_state(const Layout& head) const {
    return head.find(kHeadState)->columns > normed_.shape[1] ? residual_ : normed_;
  }

  [[nodiscard]] std::int64_t rows() const { return residual_.shape[0]; }
  [[nodiscard]] std::size_t bytes() const { return storage_.bytes(); }

 private:
  friend class Forward;

  const Layout& layout_;
  Storage storage_;
  TensorView residual_;
  TensorView delta_;
  TensorView normed_;
  TensorView scratch_;
  TensorView quantized_;
  TensorView scales_;
  std::vector<TensorView> buffers_;
};

class Forward {
 public:
  Forward(Executor& executor, const Batch& tokens, const ModelCache& cache, const Activations& activations);

  Executor& execute;
  const Batch& batch;
  const TensorView residual;  // f32 [rows, streams * hidden]
  const TensorView normed;    // [rows, hidden] in the model's 16 bits: a sublayer's input.
  const TensorView delta;     // f32 [rows, hidden]: a sublayer's output.
  // The latest such output. It joins the residual only in whatever comes next, which saves a launch.
  std::optional<TensorView> pending;
  bool only_caches = false;  // Nothing reads what the next sublayer gives.

  TensorView operator[](CacheHandle part) const { return cache_[part]; }
  TensorView operator[](const ColumnsHandle& columns) const;
  // With aligned rows.
  TensorView operator[](const ScratchHandle& scratch) const;
  // For scratch of one column: a packed vector.
  [[nodiscard]] TensorView vector(const ScratchHandle& scratch) const;
  [[nodiscard]] Input input(const TensorView& plain, InputForms forms) const {
    return activations_.input(plain, forms);
  }
  [[nodiscard]] std::int64_t page_size() const { return cache_.page_size(); }
  [[nodiscard]] Division division() const { return cache_.division(); }

  // The residual as [rows, streams, hidden].
  [[nodiscard]] TensorView streams() const;

  // Whether a product that can should take on the passes around it, such as adding its result to the
  // residual.
  [[nodiscard]] bool fuses_passes() const;
  // To be called by whatever has added `pending` to the residual.
  void joined();
  void end_layer(std::int64_t layer);

 private:
  const ModelCache& cache_;
  const Activations& activations_;
  std::optional<std::int64_t> ended_layer_;  // If `pending` is its output.
};

inline TensorView columns_from(const TensorView& rows, std::int64_t first) {
  return rows.slice(1, first, rows.shape[1] - first);
}

// Columns from `first` of [rows, any], as [rows, heads, size].
inline TensorView heads_of(const TensorView& buffer, std::int64_t first, std::int64_t heads,
                           std::int64_t size) {
  return buffer.slice(1, first, heads * size).reshape({buffer.shape[0], heads, size});
}

}  // namespace samebits
