// How checkpoints store a layer's experts. `module` is the name that ends in "experts".
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/exl3_layout.hpp"
#include "checkpoint/matrix_layout.hpp"

namespace samebits {

struct ExpertSizes {
  std::int64_t experts = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
};

enum class ExpertLayout : std::uint8_t { separate, fused, exl3 };

// As the first expert has it.
ExpertLayout expert_layout(const Checkpoint& checkpoint, const MatrixLayout& matrices,
                           const std::string& module);

// The modules of one expert: gate, up and down.
std::array<std::string, 3> expert_modules(const std::string& module, std::int64_t expert);

// Gate, up and down.
std::array<StoredMatrix, 3> take_separate_expert(Checkpoint& checkpoint, const MatrixLayout& matrices,
                                                 const std::string& module, std::int64_t expert,
                                                 const ExpertSizes& sizes);

// The weights and scales have a leading axis of experts.
struct FusedExperts {
  StoredMatrix gate_up;  // [E, 2 I, H], gate first
  StoredMatrix down;     // [E, H, I]
};

FusedExperts take_fused_experts(Checkpoint& checkpoint, const MatrixLayout& matrices,
                                const std::string& module, const ExpertSizes& sizes);

struct StoredExl3Experts {
  std::vector<std::array<StoredExl3, 3>> pieces;  // Gate, up and down of each expert's pieces, in rank order.
  int pieces_per_expert = 1;
};

StoredExl3Experts take_exl3_experts(Checkpoint& checkpoint, const std::string& module,
                                    const ExpertSizes& sizes);

}  // namespace samebits
