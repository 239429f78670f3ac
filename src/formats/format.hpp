// A format is one value that reads, shards, places, updates and multiplies its matrices.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "core/refuse.hpp"
#include "formats/input.hpp"
#include "formats/placer.hpp"
#include "ops/moe/routed/op.hpp"

namespace samebits {

class Format;

// What a model expects of one module.
struct MatrixSpec {
  std::string module;  // Without ".weight".
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  bool has_bias = false;
  // If not zero, `module` is itself a tensor, with this many matrices along a first axis.
  std::int64_t stacked = 0;
  bool is_bare = false;  // `module` is itself a tensor, of one matrix.

  [[nodiscard]] std::string weight_name() const {
    return stacked > 0 || is_bare ? module : module + ".weight";
  }
  [[nodiscard]] Dims shape() const {
    return stacked > 0 ? Dims{stacked, outputs, inputs} : Dims{outputs, inputs};
  }
};

// A module's tensors: checked, but mostly not yet read.
struct StoredMatrix {
  const Format* format = nullptr;
  MatrixSpec spec;
  std::map<std::string, StoredTensor, std::less<>> parts;  // Such as "weight", "scale" and "bias".
  std::string_view codebook;                               // Of a format that has several.
};

struct ExpertSizes {
  std::int64_t experts = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
};

// Gate, up and down.
using ProjectionNames = std::array<std::string_view, 3>;
inline constexpr ProjectionNames kUsualProjections{"gate_proj", "up_proj", "down_proj"};
using StoredExpert = std::array<StoredMatrix, 3>;
using ExpertSpec = std::array<MatrixSpec, 3>;

struct StoredExperts {
  std::string module;                // The name that ends in "experts".
  std::vector<StoredExpert> pieces;  // An expert may be cut along its intermediate size.
  int pieces_per_expert = 1;
  int headroom = 0;  // Bits that a format which holds the activation in f16 must leave above the usual.
};

// Placed matrices that share an input, and whose outputs lie side by side.
struct Product {
  std::int64_t outputs = 0;
  InputForms reads;
  std::function<void(OpRunner& execute, const Input& input, const TensorView& out)> multiply;
  std::optional<TensorView> plain_matrix;  // Its weight, if other ops can take that: one 16-bit matrix.
  // As multiply(), but adds to an f32 `out`. Not every format can.
  std::function<void(OpRunner& execute, const Input& input, const TensorView& out)> add;
  // For gate and up: writes their activation, and not the products. False, with nothing done, if that would
  // save no launch.
  std::function<bool(OpRunner& execute, const Input& input, const Activation& activation,
                     const TensorView& out)>
      activate;
  // For down: as multiply() or add(), from the result of `swiglu`, which it never stores.
  std::function<void(OpRunner& execute, const SwiGlu& swiglu, const TensorView& out, bool adds)>
      multiply_activated;
};

// Placed experts, which run `route` first unless it is null. They read the plain form of their input.
using ExpertProducts = std::function<void(OpRunner& execute, const Route* route, const MoeTokens& tokens)>;

class Format {
 public:
  virtual ~Format() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  // Whether the module is stored in this format, if no earlier one of the model's formats has claimed it.
  [[nodiscard]] virtual bool holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const = 0;
  // Refuses by name a tensor that is missing, or has another shape or dtype.
  virtual StoredMatrix read(CheckpointReader& checkpoint, const MatrixSpec& spec) const = 0;
  // The same for a matrix that was joined from equal shards of outputs. It stays whole, unless each has its
  // own blocks.
  virtual std::vector<StoredMatrix> read_shards(CheckpointReader& checkpoint, const MatrixSpec& spec,
                                                std::int64_t /*shards*/) const {
    return {read(checkpoint, spec)};
  }

  // Nothing, unless the expert is stored in pieces of its intermediate size.
  virtual std::vector<StoredExpert> read_pieces(CheckpointReader& /*checkpoint*/,
                                                const ExpertSpec& /*expert*/) const {
    return {};
  }

  // The matrix on the CPU in the model's 16 bits, for a layer that multiplies by it in its own way.
  [[nodiscard]] virtual Tensor widened(const StoredMatrix& matrix) const {
    refuse("{} is {}, but must be stored in 16 bits or block FP8", matrix.spec.module, name());
  }

  // How many outputs share a scale or a transform.
  [[nodiscard]] virtual std::int64_t block() const = 0;
  // Some of the outputs, which keep their bits. They start at a multiple of block(), and end at one or at the
  // last.
  [[nodiscard]] virtual StoredMatrix shard(StoredMatrix matrix, std::int64_t first,
                                           std::int64_t count) const = 0;

  // These take matrices of this format, or dense ones if it can encode them, and add a slot for each tensor.
  // Neighbours share a launch wherever that changes no bit.
  [[nodiscard]] virtual std::vector<Product> place(const Placer& placer,
                                                   std::span<const StoredMatrix> neighbours) const = 0;
  [[nodiscard]] virtual ExpertProducts place_experts(const Placer& placer,
                                                     const StoredExperts& experts) const = 0;
};

// Runs a mixture-of-experts op that has all but its tokens.
template <class Op>
ExpertProducts expert_products(Op prepared) {
  return [prepared](OpRunner& execute, const Route* route, const MoeTokens& tokens) {
    // How many are taken at once. Each further part of a pass reads every expert again, while the workspace
    // grows with a part.
    constexpr std::int64_t kManyTokens = 8192;
    constexpr std::int64_t kFewTokens = 4096;
    constexpr std::size_t kRoomyWorkspace = std::size_t{1} << 30;
    Op op = prepared;
    op.tokens = tokens;
    op.tokens.capacity = kManyTokens;
    if (tokens.x.shape[0] > kFewTokens && plan(op).workspace_bytes > kRoomyWorkspace)
      op.tokens.capacity = kFewTokens;
    if constexpr (std::is_constructible_v<AnyMoe, Op>) {
      if (route != nullptr) return execute(RoutedExperts{*route, op});
    }
    if (route != nullptr) execute(*route);
    execute(op);
  };
}

}  // namespace samebits
