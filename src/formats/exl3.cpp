#include "formats/exl3.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "checkpoint/json.hpp"
#include "core/check.hpp"
#include "ops/gemm/exl3/fused.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "ops/gemm/exl3/swiglu.hpp"
#include "ops/gemm/exl3/trellis.hpp"
#include "samebits/exl3_linears.hpp"

namespace samebits {
namespace {

static_assert(Exl3Format::kBlock == exl3::kHadamardSize);

constexpr std::int64_t kTile = exl3::kTileSize;

std::int64_t padded(std::int64_t size) { return round_up(size, Exl3Format::kBlock); }

std::string piece_name(const std::string& projection, std::size_t rank) {
  return fmt::format("{}.rank{}", projection, rank);
}

Exl3Codebook codebook_of(std::string_view name) {
  if (name == "mul1") return Exl3Codebook::mul1;
  return name == "mcg" ? Exl3Codebook::mcg : Exl3Codebook::three_inst;
}

// A marker holds its codebook's multiplier. Early converters could choose another, which no kernel has.
bool take_marker(CheckpointReader& checkpoint, const std::string& name, std::uint32_t multiplier) {
  if (!checkpoint.holds(name)) return false;
  const std::uint32_t value = *checkpoint.take(name, {}, std::array{DType::i32}).read().as<std::uint32_t>();
  if (value != multiplier) refuse("tensor {} holds {:#x}, but must hold {:#x}", name, value, multiplier);
  return true;
}

std::string_view take_codebook(CheckpointReader& checkpoint, const std::string& module) {
  const bool mcg = take_marker(checkpoint, module + ".mcg", exl3::kMcgMultiplier);
  const bool mul1 = take_marker(checkpoint, module + ".mul1", exl3::kMul1Multiplier);
  if (mcg && mul1) refuse("tensors {0}.mcg and {0}.mul1 name two codebooks for one module", module);
  if (mul1) return "mul1";
  return mcg ? "mcg" : "3inst";
}

StoredTensor take_trellis(CheckpointReader& checkpoint, const MatrixSpec& spec, Exl3Codebook codebook) {
  const std::string name = spec.module + ".trellis";
  const Dims shape = checkpoint.peek(name).shape();
  if (shape.rank() != 3 || !exl3::is_valid_record(shape[2], codebook)) {
    refuse("tensor {} has shape {}, but must have three sizes, the last {}", name, to_string(shape),
           exl3::kValidRecords);
  }
  return checkpoint.take(name, {padded(spec.inputs) / kTile, padded(spec.outputs) / kTile, shape[2]},
                         std::array{DType::i16});
}

// `signs` names the packed signs of older checkpoints, which count only where the scales are absent.
StoredTensor take_scales(CheckpointReader& checkpoint, const std::string& signs, std::int64_t size) {
  const std::string scales = signs + "h";
  if (checkpoint.holds(signs) && !checkpoint.holds(scales))
    return StoredTensor(
        exl3_unpack_signs(checkpoint.take(signs, {size / 16}, std::array{DType::i16}).read()));
  checkpoint.skip(signs);
  return checkpoint.take(scales, {size}, std::array{DType::f16});
}

// Shares may be unequal, so only a piece's own tensors tell its part of the intermediate size.
std::int64_t piece_width(const CheckpointReader& checkpoint, const std::string& gate,
                         std::int64_t remaining) {
  const Dims shape = checkpoint.peek(gate + ".trellis").shape();
  const std::int64_t tiles = shape.rank() == 3 ? shape[1] : 0;
  if (tiles < 1 || tiles > remaining / kTile || tiles * kTile % Exl3Format::kBlock != 0) {
    refuse("tensor {}.trellis has shape {}, but must cover whole blocks of {} of the {} outputs that remain",
           gate, to_string(shape), Exl3Format::kBlock, remaining);
  }
  return tiles * kTile;
}

void refuse_updates(Slots& slots, const std::string& module) {
  slots.add_all_under(module + ".", [](Update& /*update*/, const std::string& name) {
    refuse("tensor {} belongs to an EXL3 module, which cannot be replaced in place", brief(name));
  });
}

// All but its input and output.
Exl3Linear place_linear(const Placer& placer, const StoredMatrix& matrix) {
  const StoredTensor& trellis = matrix.parts.at("trellis");
  const Tensor suh = matrix.parts.at("suh").read();
  Exl3Linear op{.trellis = placer.storage.packed(DType::i16, trellis.shape()),
                .suh = placer.storage.copy_of(suh),
                .svh = placer.storage.copy_of(matrix.parts.at("svh").read()),
                .codebook = codebook_of(matrix.codebook),
                .input_exponent = exl3_input_exponent(suh)};
  if (matrix.spec.has_bias) op.bias = placer.storage.copy_of(matrix.parts.at("bias").read());
  const Dims rows{trellis.shape()[0], trellis.shape()[1] * trellis.shape()[2]};
  placer.write({{.source = trellis.reshape(rows), .target = op.trellis.reshape(rows)}});
  refuse_updates(placer.slots, matrix.spec.module);
  return op;
}

void add_fused_forms(const Exl3Linear& prepared, Product& product) {
  const auto bound = [prepared](const TensorView& x, const TensorView& out) {
    Exl3Linear op = prepared;
    op.x = x;
    op.out = out;
    return op;
  };
  product.add = [bound](OpRunner& execute, const Input& input, const TensorView& out) {
    execute(FusedExl3Linear{.linear = bound(input.plain, out), .adds = true});
  };
  product.multiply_activated = [bound](OpRunner& execute, const SwiGlu& swiglu, const TensorView& out,
                                       bool adds) {
    execute(FusedExl3Linear{bound(swiglu.gate, out), swiglu.up, swiglu.activation, adds});
  };
}

Product place_together(const Placer& placer, std::span<const StoredMatrix> matrices) {
  Exl3Linears prepared;
  std::vector<std::int64_t> widths;
  Product product{.reads = {.plain = true}};
  for (const StoredMatrix& matrix : matrices) {
    prepared.layers.push_back(place_linear(placer, matrix));
    product.outputs += widths.emplace_back(matrix.spec.outputs);
  }
  product.multiply = [prepared, widths](OpRunner& execute, const Input& input, const TensorView& out) {
    Exl3Linears op = prepared;
    std::int64_t column = 0;
    for (std::size_t i = 0; i < widths.size(); column += widths[i++]) {
      op.layers[i].x = input.plain;
      op.layers[i].out = out.slice(1, column, widths[i]);
    }
    widths.size() == 1 ? execute(op.layers.front()) : execute(op);
  };
  if (widths.size() == 1) add_fused_forms(prepared.layers.front(), product);
  if (widths.size() != 2 || widths[0] != widths[1]) return product;
  product.activate = [prepared](OpRunner& execute, const Input& input, const Activation& activation,
                                const TensorView& out) {
    Exl3SwiGlu op{prepared.layers[0], prepared.layers[1], activation};
    op.gate.x = op.up.x = input.plain;
    op.gate.out = op.up.out = out;
    if (!saves_launch(op)) return false;
    execute(op);
    return true;
  };
  return product;
}

}  // namespace

bool Exl3Format::holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  for (const char* suffix : {".slice.0.trellis", ".slice.0.weight"}) {
    if (checkpoint.holds(spec.module + suffix))
      refuse("tensor {}{} is a piece of a sliced MLP, which is not supported", spec.module, suffix);
  }
  for (const std::string& name : {spec.module + ".trellis", piece_name(spec.module, 0) + ".trellis"}) {
    if (!checkpoint.holds(name)) continue;
    if (!is_announced_) refuse("tensor {} is EXL3, but config.json's quant_method is not exl3", name);
    return true;
  }
  return false;
}

StoredMatrix Exl3Format::read(CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  StoredMatrix matrix{.format = this, .spec = spec, .codebook = take_codebook(checkpoint, spec.module)};
  matrix.parts["trellis"] = take_trellis(checkpoint, spec, codebook_of(matrix.codebook));
  matrix.parts["suh"] = take_scales(checkpoint, spec.module + ".su", padded(spec.inputs));
  matrix.parts["svh"] = take_scales(checkpoint, spec.module + ".sv", padded(spec.outputs));
  if (spec.has_bias) {
    const StoredTensor& bias = checkpoint.take(spec.module + ".bias", {padded(spec.outputs)}, kFloatTypes);
    matrix.parts["bias"] =
        bias.dtype() == DType::f32 ? StoredTensor(bias.read_as(DType::f16)) : bias;  // As in exllamav3.
  }
  checkpoint.skip(spec.module + ".scale");  // No part of the format's arithmetic.
  return matrix;
}

std::vector<StoredExpert> Exl3Format::read_pieces(CheckpointReader& checkpoint,
                                                  const ExpertSpec& expert) const {
  if (!checkpoint.holds(piece_name(expert[0].module, 0) + ".trellis")) return {};
  std::vector<StoredExpert> pieces;
  for (std::int64_t remaining = padded(expert[0].outputs); remaining > 0;) {
    ExpertSpec piece = expert;
    for (MatrixSpec& spec : piece) spec.module = piece_name(spec.module, pieces.size());
    const std::int64_t width = piece_width(checkpoint, piece[0].module, remaining);
    piece[0].outputs = piece[1].outputs = piece[2].inputs = width;
    pieces.push_back({read(checkpoint, piece[0]), read(checkpoint, piece[1]), read(checkpoint, piece[2])});
    remaining -= width;
  }
  return pieces;
}

StoredMatrix Exl3Format::shard(StoredMatrix matrix, std::int64_t first, std::int64_t count) const {
  matrix.spec.outputs = count;
  for (auto& [name, part] : matrix.parts) {
    if (name == "trellis") part = part.slice(1, first / kTile, padded(count) / kTile);
    if (name == "svh" || name == "bias") part = part.slice(0, first, padded(count));
  }
  return matrix;
}

std::vector<Product> Exl3Format::place(const Placer& placer, std::span<const StoredMatrix> neighbours) const {
  std::vector<Product> products;
  while (!neighbours.empty()) {
    const std::size_t count = std::min<std::size_t>(neighbours.size(), Exl3Linears::kMaxLayers);
    products.push_back(place_together(placer, neighbours.first(count)));
    neighbours = neighbours.subspan(count);
  }
  return products;
}

ExpertProducts Exl3Format::place_experts(const Placer& placer, const StoredExperts& stored) const {
  std::size_t bytes = 0;
  for (const StoredExpert& piece : stored.pieces) {
    for (const StoredMatrix& matrix : piece) {
      for (const auto& [name, part] : matrix.parts) bytes += part.bytes();
    }
  }
  placer.storage.keep(nullptr, bytes);
  if (placer.writer.is_dry()) return {};

  std::vector<Tensor> on_host;
  const auto layer_of = [&](const StoredMatrix& matrix) {
    const auto in_memory = [&](const char* name) {
      const StoredTensor& part = matrix.parts.at(name);
      return part.memory() != nullptr ? *part.memory() : on_host.emplace_back(part.read()).view();
    };
    return Exl3Layer{.trellis = in_memory("trellis"),
                     .suh = in_memory("suh"),
                     .svh = in_memory("svh"),
                     .codebook = codebook_of(matrix.codebook)};
  };
  std::vector<Exl3Expert> pieces;
  pieces.reserve(stored.pieces.size());
  for (const auto& [gate, up, down] : stored.pieces)
    pieces.push_back({layer_of(gate), layer_of(up), layer_of(down)});
  std::shared_ptr<const Exl3Experts> placed;
  try {
    placed = std::make_shared<const Exl3Experts>(pieces, placer.storage.device(), stored.pieces_per_expert,
                                                 stored.headroom);
  } catch (const InvalidArgument& problem) {
    refuse("{}: {}", stored.module, problem.what());
  }
  placer.storage.keep(placed, 0);
  refuse_updates(placer.slots, stored.module);
  return expert_products(Exl3Moe{.experts = placed->views()});
}

}  // namespace samebits
