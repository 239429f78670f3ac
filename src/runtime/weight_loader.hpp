#pragma once

#include <cstdint>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/formats.hpp"
#include "formats/ngram_table.hpp"
#include "runtime/dealt_experts.hpp"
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
    // The runs of outputs to keep, if not all. Each is widened to whole blocks.
    std::vector<Share> only;

    // With the outputs that this rank holds.
    static Module held(std::string module, const Shares& columns, bool stays_as_stored = false) {
      return {.name = std::move(module),
              .outputs = columns.total(),
              .as_stored = stays_as_stored,
              .only = {columns.held()}};
    }
  };

  CheckpointReader& checkpoint;
  const Formats& formats;
  Placer placer;
  Layout& layout;
  std::set<std::string_view>& formats_used;
  const Ranks& ranks;

  // Of the activations.
  [[nodiscard]] DType dtype() const { return formats.dense().dtype(); }

  // Of heads with `size` outputs each. Heads that share a block stay together.
  [[nodiscard]] Shares heads(std::int64_t count, std::int64_t size) const {
    return ranks.shares(count, Shares::kBlock / std::gcd(Shares::kBlock, size));
  }

  // Modules that read the same input. The ranks divide their outputs, and gather them.
  [[nodiscard]] Linear linear(const std::vector<Module>& modules, std::int64_t inputs) const;
  // The same, for an input of which each rank makes a share.
  [[nodiscard]] Linear linear(const std::vector<Module>& modules, const Shares& inputs) const;
  // This rank computes all of these, and gathers nothing.
  [[nodiscard]] Linear local(const std::vector<Module>& modules, std::int64_t inputs) const;
  // A table of rows in the model's 16 bits, which is also a linear layer.
  [[nodiscard]] Linear table(const std::string& module, std::int64_t rows, std::int64_t columns) const;
  [[nodiscard]] DealtExperts::Held experts(const std::string& module, const ExpertSizes& sizes,
                                           const ProjectionNames& projections, int headroom) const;

  [[nodiscard]] bool holds(const std::string& module) const { return formats.holds(checkpoint, {module}); }
  // A small tensor of floats, as a vector. With `adds_one` it is f32, and one more than the checkpoint holds.
  [[nodiscard]] TensorView vector(const std::string& name, const Dims& shape, bool adds_one = false) const;
  // Some runs of its first axis, end to end.
  [[nodiscard]] TensorView vector_of(const std::string& name, const Dims& shape,
                                     const std::vector<Share>& runs) const;
  // One that keeps f32's digits in any model, as a router's bias must.
  [[nodiscard]] TensorView in_f32(const std::string& name, const Dims& shape) const;
  // The same run of the first axis of small tensors of one shape, end to end in f32.
  [[nodiscard]] TensorView joined_in_f32(const std::vector<std::string>& names, const Dims& shape,
                                         Share run) const;
  // A matrix of i64 or i32 numbers from 0 to below `limit`, in i32.
  [[nodiscard]] TensorView indices(const std::string& name, const Dims& shape, std::int64_t limit) const;
  // A matrix in the model's 16 bits, as matrices of other `shapes`, which `cut` fills from it on the CPU.
  using Cut = std::function<void(const TensorView& matrix, std::span<const Tensor> parts)>;
  [[nodiscard]] std::vector<TensorView> rearranged(const MatrixSpec& spec, const std::vector<Dims>& shapes,
                                                   const Cut& cut) const;
  [[nodiscard]] NgramLookup ngram_table(const NgramTableSpec& spec) const;
  // A tensor that checkpoints may hold, though nothing needs it.
  void ignore(const std::string& name) const;
};

}  // namespace samebits
