#pragma once

#include <string>
#include <vector>

#include "harness/case.hpp"

namespace samebits::contract {

// A written operand, or one sample's part of it, packed on the CPU.
struct Piece {
  std::size_t operand;
  Sample sample;
  Tensor values;
};

// One draw of a case's inputs, and what the twin makes of them.
struct Truth {
  Truth(const Case& shape, int draw_number);

  int draw;
  std::vector<Tensor> initial;  // By operand. A plain output has no memory here.
  Views inputs;                 // Of `initial`.
  std::vector<Piece> results;
};

std::string sha256_of(const std::vector<Piece>& pieces);

}  // namespace samebits::contract
