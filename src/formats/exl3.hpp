#pragma once

#include "formats/format.hpp"

namespace samebits {

// Trellis-coded matrices, as exllamav3's converter stores them. docs/models.md lists the tensors.
class Exl3Format final : public Format {
 public:
  // The converter pads both sizes of a matrix to a multiple of this, which one transform spans.
  static constexpr std::int64_t kBlock = 128;

  // `is_announced`: config.json says that the checkpoint is EXL3. Otherwise a trellis is refused.
  explicit Exl3Format(bool is_announced) : is_announced_(is_announced) {}

  [[nodiscard]] std::string_view name() const override { return "exl3"; }
  [[nodiscard]] bool holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  StoredMatrix read(CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  std::vector<StoredExpert> read_pieces(CheckpointReader& checkpoint,
                                        const ExpertSpec& expert) const override;

  [[nodiscard]] std::int64_t block() const override { return kBlock; }
  [[nodiscard]] StoredMatrix shard(StoredMatrix matrix, std::int64_t first,
                                   std::int64_t count) const override;

  [[nodiscard]] std::vector<Product> place(const Placer& placer,
                                           std::span<const StoredMatrix> neighbours) const override;
  [[nodiscard]] ExpertProducts place_experts(const Placer& placer,
                                             const StoredExperts& stored) const override;

 private:
  bool is_announced_;
};

}  // namespace samebits
