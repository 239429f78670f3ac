#include "checkpoint/expert_layout.hpp"

#include <fmt/core.h>

#include "checkpoint/fp8_layout.hpp"
#include "core/refuse.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "samebits/fp8.hpp"

namespace samebits {
namespace {

std::string piece_name(const std::string& projection, int rank) {
  return fmt::format("{}.rank{}", projection, rank);
}

StoredMatrix take_fused(Checkpoint& checkpoint, const std::string& name, const Dims& shape, DType dtype) {
  StoredMatrix stored{.weight = checkpoint.take_unaligned(name, shape, std::array{dtype, DType::e4m3})};
  stored.scale = take_fused_fp8_scales(checkpoint, name, stored.weight);
  return stored;
}

void add_exl3_piece(Checkpoint& checkpoint, const std::array<std::string, 3>& modules, std::int64_t hidden,
                    std::int64_t width, StoredExl3Experts& stored) {
  const auto& [gate, up, down] = modules;
  stored.pieces.push_back({take_exl3(checkpoint, gate, hidden, width, false),
                           take_exl3(checkpoint, up, hidden, width, false),
                           take_exl3(checkpoint, down, width, hidden, false)});
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (stored.pieces.back()[i].codebook == stored.pieces.front()[0].codebook) continue;
    refuse("{} has another codebook than the experts before it", modules[i]);
  }
}

// Shares may be unequal, so only a piece's own tensors tell its part of the intermediate size.
std::int64_t piece_width(const Checkpoint& checkpoint, const std::string& gate, std::int64_t remaining) {
  const Dims shape = checkpoint.shape_of(gate + ".trellis");
  const std::int64_t tiles = shape.rank() == 3 ? shape[1] : 0;
  if (tiles < 1 || tiles > remaining / exl3::kTileSize ||
      tiles * exl3::kTileSize % exl3::kHadamardSize != 0) {
    refuse("tensor {}.trellis has shape {}, but must cover whole blocks of {} of the {} outputs that remain",
           gate, to_string(shape), exl3::kHadamardSize, remaining);
  }
  return tiles * exl3::kTileSize;
}

// Adds one expert to `stored`, and returns how many pieces it has.
int take_exl3_expert(Checkpoint& checkpoint, const std::array<std::string, 3>& modules,
                     const ExpertSizes& sizes, StoredExl3Experts& stored) {
  const auto& [gate, up, down] = modules;
  if (!holds_exl3(checkpoint, piece_name(gate, 0))) {
    add_exl3_piece(checkpoint, modules, sizes.hidden, sizes.intermediate, stored);
    return 1;
  }
  int rank = 0;
  for (std::int64_t remaining = exl3_padded(sizes.intermediate); remaining > 0; ++rank) {
    const std::array piece{piece_name(gate, rank), piece_name(up, rank), piece_name(down, rank)};
    const std::int64_t width = piece_width(checkpoint, piece[0], remaining);
    add_exl3_piece(checkpoint, piece, sizes.hidden, width, stored);
    remaining -= width;
  }
  return rank;
}

}  // namespace

std::array<std::string, 3> expert_modules(const std::string& module, std::int64_t expert) {
  const std::string prefix = fmt::format("{}.{}.", module, expert);
  return {prefix + "gate_proj", prefix + "up_proj", prefix + "down_proj"};
}

ExpertLayout expert_layout(const Checkpoint& checkpoint, const MatrixLayout& matrices,
                           const std::string& module) {
  if (checkpoint.holds(module + ".gate_up_proj") || checkpoint.holds(module + ".down_proj")) {
    return ExpertLayout::fused;
  }
  for (const std::string& projection : expert_modules(module, 0)) {
    if (matrices.is_exl3(checkpoint, projection) || matrices.is_exl3(checkpoint, piece_name(projection, 0))) {
      return ExpertLayout::exl3;
    }
  }
  return ExpertLayout::separate;
}

std::array<StoredMatrix, 3> take_separate_expert(Checkpoint& checkpoint, const MatrixLayout& matrices,
                                                 const std::string& module, std::int64_t expert,
                                                 const ExpertSizes& sizes) {
  const auto [gate, up, down] = expert_modules(module, expert);
  return {matrices.take(checkpoint, gate, {sizes.intermediate, sizes.hidden}, false),
          matrices.take(checkpoint, up, {sizes.intermediate, sizes.hidden}, false),
          matrices.take(checkpoint, down, {sizes.hidden, sizes.intermediate}, false)};
}

FusedExperts take_fused_experts(Checkpoint& checkpoint, const MatrixLayout& matrices,
                                const std::string& module, const ExpertSizes& sizes) {
  const auto [experts, hidden, intermediate] = sizes;
  FusedExperts fused{
      take_fused(checkpoint, module + ".gate_up_proj", {experts, 2 * intermediate, hidden}, matrices.dtype),
      take_fused(checkpoint, module + ".down_proj", {experts, hidden, intermediate}, matrices.dtype)};
  if (fused.gate_up.scale && intermediate % kFp8Block != 0) {
    refuse("tensor {}.gate_up_proj has a block of scales that spans gate and up, as {} is no multiple of {}",
           module, intermediate, kFp8Block);
  }
  return fused;
}

StoredExl3Experts take_exl3_experts(Checkpoint& checkpoint, const std::string& module,
                                    const ExpertSizes& sizes) {
  StoredExl3Experts stored;
  for (std::int64_t expert = 0; expert < sizes.experts; ++expert) {
    const int pieces = take_exl3_expert(checkpoint, expert_modules(module, expert), sizes, stored);
    if (expert == 0) stored.pieces_per_expert = pieces;
    if (pieces != stored.pieces_per_expert) {
      refuse("{0}.{1} and {0}.0 must be stored in as many pieces, not {2} and {3}", module, expert, pieces,
             stored.pieces_per_expert);
    }
  }
  return stored;
}

}  // namespace samebits
