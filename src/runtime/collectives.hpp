#pragma once

#include <cstdint>

#include "core/op_runner.hpp"
#include "runtime/shares.hpp"

namespace samebits {

// Moves the columns of matrices between ranks, over any transport. No size depends on what a device holds.
class Collectives : public OpRunner {
 public:
  static constexpr std::int64_t kPadding = 8;  // As MoeCombine needs.

  Collectives(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }

  // Fills in the other ranks' columns of a matrix. There must be a share for each rank.
  void join(const Shares& columns, const TensorView& matrix);
  // This rank's columns of every rank's matrix, rank under rank, and any values up to a multiple of kPadding.
  // They last until the next call of either.
  TensorView exchange(const Shares& columns, const TensorView& matrix);

 private:
  // Packed, and until it is called again.
  virtual TensorView in_transit(DType dtype, const Dims& shape) = 0;
  // As Ranks has them.
  virtual void all_gather(const TensorView& all) = 0;
  virtual void all_to_all(const TensorView& sent, const TensorView& received) = 0;

  void copy_parts(const Shares& columns, const TensorView& matrix, const TensorView& parts, bool joins);

  int rank_;
  int ranks_;
};

}  // namespace samebits
