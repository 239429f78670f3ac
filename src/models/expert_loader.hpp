#pragma once

#include <array>
#include <string>
#include <utility>

#include "checkpoint/expert_layout.hpp"
#include "models/experts.hpp"
#include "models/weight_placer.hpp"

namespace samebits {

// Gathers the experts of one layer, however they are stored, into what one op takes.
class ExpertLoader {
 public:
  ExpertLoader(Checkpoint& checkpoint, WeightPlacer& placer, MatrixLayout matrices, std::string module,
               const ExpertSizes& sizes)
      : checkpoint_(checkpoint),
        placer_(placer),
        matrices_(matrices),
        module_(std::move(module)),
        sizes_(sizes) {}

  Experts load();

 private:
  using Stacks = std::array<ScaledWeight, 3>;  // Gate, up and down, each [E, N, K].

  Stacks load_separate();
  Stacks load_fused();
  Exl3Experts load_exl3();
  ScaledWeight place_fused(const ScaledWeight& stored, DType dtype);
  void note(const Stacks& stacks);
  // A layer's experts share a format, so the first matrix decides it.
  [[nodiscard]] DType dtype_following(const StoredMatrix& first) const;
  void require_format(const std::string& name, const StoredMatrix& stored, DType dtype) const;

  Checkpoint& checkpoint_;
  WeightPlacer& placer_;
  MatrixLayout matrices_;
  std::string module_;
  ExpertSizes sizes_;
  bool mapped_ = false;  // Some of the experts stay in the file.
};

}  // namespace samebits
