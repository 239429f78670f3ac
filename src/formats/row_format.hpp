#pragma once

#include <optional>

#include "formats/format.hpp"

namespace samebits {

// A placed matrix, or a stack of them, with its scales if the format has any.
struct Rows {
  TensorView weight;
  std::optional<TensorView> scale;
};

// What formats have in common that keep a row of weights for each output, and a row of scales for each
// block() of them: their matrices can be stacked into one, and overwritten in place.
class RowFormat : public Format {
 public:
  // `dtype` is that of the model's activations.
  explicit RowFormat(DType dtype, bool rounds_vectors) : dtype_(dtype), rounds_vectors_(rounds_vectors) {}

  [[nodiscard]] DType dtype() const { return dtype_; }
  // What a bias or a norm's weight is kept as.
  [[nodiscard]] DType vector_dtype(DType stored) const { return rounds_vectors_ ? dtype_ : stored; }

  [[nodiscard]] StoredMatrix shard(StoredMatrix matrix, std::int64_t first, std::int64_t count) const final;
  [[nodiscard]] std::vector<Product> place(const Placer& placer,
                                           std::span<const StoredMatrix> neighbours) const final;
  [[nodiscard]] ExpertProducts place_experts(const Placer& placer, const StoredExperts& stored) const final;

  // The tensor `name` of an update, of any shape [..., N, K], with whatever belongs to it.
  virtual StoredMatrix read_update(Update& update, const std::string& name, const Dims& shape) const = 0;

 private:
  // Room for [..., N, K].
  [[nodiscard]] virtual Rows allocate(Storage& storage, const Dims& shape) const = 0;
  [[nodiscard]] virtual std::vector<Write> writes(const StoredMatrix& source, const Rows& target) const = 0;
  [[nodiscard]] virtual Product product(const Rows& rows, const std::optional<TensorView>& bias) const = 0;
  [[nodiscard]] virtual ExpertProducts experts(const StackedWeights& gate, const StackedWeights& up,
                                               const StackedWeights& down) const = 0;

  [[nodiscard]] bool stacks_under(const StoredMatrix& below, const StoredMatrix& above) const;
  [[nodiscard]] Product place_stack(const Placer& placer, std::span<const StoredMatrix> stack) const;
  void fill(const Placer& placer, const StoredMatrix& source, const Rows& target) const;
  [[nodiscard]] Slot fused_slot(const std::vector<Rows>& stacks) const;

  DType dtype_;
  bool rounds_vectors_;
};

// One of the matrices that a tensor of fused experts holds.
StoredMatrix matrix_at(StoredMatrix stack, std::int64_t index);
// The gate and the up projection in one of them. Refuses a block of scales that would span both.
std::array<StoredMatrix, 2> halves_of(const StoredMatrix& gate_up, const std::string& name);

// `gemm` makes the op from an input and an output.
template <class Adding, class Gemm>
Product gemm_product(const TensorView& weight, InputForms reads, const Gemm& gemm) {
  return {.outputs = weight.shape[0],
          .reads = reads,
          .multiply = [gemm](OpRunner& execute, const Input& input,
                             const TensorView& out) { execute(gemm(input, out)); },
          .add = [gemm](OpRunner& execute, const Input& input,
                        const TensorView& out) { execute(Adding{gemm(input, out)}); }};
}

}  // namespace samebits
