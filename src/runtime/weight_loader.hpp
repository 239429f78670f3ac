#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/formats.hpp"
#include "formats/ngram_table.hpp"
#include "runtime/layout.hpp"
#include "runtime/linear.hpp"

namespace samebits {

// Takes a model's modules from a checkpoint, in whichever format each is stored, and places them on its
// device. Whatever it returns can be updated through the placer's slots.
struct WeightLoader {
  struct Module {
    std::string name;  // Without ".weight".
    std::int64_t outputs;
    bool has_bias = false;
    bool as_stored = false;   // It is never quantized on load.
    bool is_bare = false;     // See MatrixSpec.
    std::int64_t shards = 1;  // See Format::read_shards.
  };

  CheckpointReader& checkpoint;
  const Formats& formats;
  Placer placer;
  Layout& layout;
  std::set<std::string_view>& formats_used;

  // Of the activations.
  [[nodiscard]] DType dtype() const { return formats.dense().dtype(); }

  // Modules that read the same input.
  [[nodiscard]] Linear linear(const std::vector<Module>& modules, std::int64_t inputs) const;
  // A table of rows in the model's 16 bits, which is also a linear layer.
  [[nodiscard]] Linear table(const std::string& module, std::int64_t rows, std::int64_t columns) const;
  [[nodiscard]] ExpertProducts experts(const std::string& module, const ExpertSizes& sizes,
                                       const ProjectionNames& projections, int headroom) const;

  [[nodiscard]] bool holds(const std::string& module) const { return formats.holds(checkpoint, {module}); }
  // A small tensor of floats, as a vector. With `adds_one` it is f32, and one more than the checkpoint holds.
  [[nodiscard]] TensorView vector(const std::string& name, const Dims& shape, bool adds_one = false) const;
  // One that keeps f32's digits in any model, as a router's bias must.
  [[nodiscard]] TensorView in_f32(const std::string& name, const Dims& shape) const;
  // Small tensors of one shape, end to end in f32.
  [[nodiscard]] TensorView joined_in_f32(const std::vector<std::string>& names, const Dims& shape) const;
  // A matrix of i64 or i32 numbers from 0 to below `limit`, in i32.
  [[nodiscard]] TensorView indices(const std::string& name, const Dims& shape, std::int64_t limit) const;
  // A matrix in the model's 16 bits, in the parts that `cut` makes of it on the CPU.
  using Cut = std::function<std::vector<Tensor>(const Tensor& matrix)>;
  [[nodiscard]] std::vector<TensorView> rearranged(const MatrixSpec& spec, const Cut& cut) const;
  [[nodiscard]] NgramLookup ngram_table(const NgramTableSpec& spec) const;
  // A tensor that checkpoints may hold, though nothing needs it.
  void ignore(const std::string& name) const;
};

}  // namespace samebits
