#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "formats/dense.hpp"
#include "formats/scheme.hpp"

namespace samebits {

// The formats that one model's modules may have. It finds each module's own, so that no caller names one.
// What it reads or places must not outlive it.
class Formats {
 public:
  // `embeddings` is the dtype of that tensor, which gives the model its own: f32 makes it, and all of its
  // floats, bf16. With `quantizes`, dense matrices are placed as block FP8.
  Formats(const Scheme& scheme, DType embeddings, bool quantizes);

  // The dtype of the tensor `module`.weight, as the constructor takes it. Refuses a quantized table by name.
  static DType dtype_of_embeddings(const CheckpointReader& checkpoint, const std::string& module);

  [[nodiscard]] const DenseFormat& dense() const { return *dense_; }
  // Whether the checkpoint has the module in any format.
  [[nodiscard]] bool holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const;
  StoredMatrix read(CheckpointReader& checkpoint, const MatrixSpec& spec) const;
  std::vector<StoredMatrix> read_shards(CheckpointReader& checkpoint, const MatrixSpec& spec,
                                        std::int64_t shards) const {
    return format_of(checkpoint, spec).read_shards(checkpoint, spec, shards);
  }
  // `count` of a layer's experts from `first` on, separate, fused or in pieces. They share a placed format.
  StoredExperts read_experts(CheckpointReader& checkpoint, const std::string& module,
                             const ExpertSizes& sizes, std::int64_t first, std::int64_t count,
                             const ProjectionNames& projections = kUsualProjections) const;
  // The tensor `name` of an update as Format::widened() gives it, from floats or from FP8 with its scales.
  Tensor read_widened(Update& update, const std::string& name, const Dims& shape) const;

  // The one that a matrix is placed in, unless the model keeps it as it is stored.
  [[nodiscard]] const Format& placed(const StoredMatrix& matrix) const;

 private:
  [[nodiscard]] const Format& format_of(const CheckpointReader& checkpoint, const MatrixSpec& spec) const;

  std::unique_ptr<DenseFormat> dense_;
  std::vector<std::unique_ptr<Format>> quantized_;
  const Format* of_dense_;
  const RowFormat* most_updates_ = dense_.get();  // It reads any update that another one does.
};

// The modules of one of the experts under `module`.
ExpertSpec expert_spec(const std::string& module, const ExpertSizes& sizes, std::int64_t expert,
                       const ProjectionNames& projections = kUsualProjections);

}  // namespace samebits
