#pragma once

#include "bench/problem.hpp"
#include "samebits/exl3.hpp"

namespace samebits::bench {

struct Exl3Shape {
  Exl3Codebook codebook;
  double bits;
  std::int64_t m, n, k;
  DType out = DType::f16;
};

// Enough layers of one shape to keep them cold, with one input in f16 and one output.
struct Exl3Layers {
  Exl3Layers(Pools& pools, const Exl3Shape& shape);

  Exl3Linear operator()(int copy) const;

  Work work;
  Rotation rotation;
  Copies trellis, suh, svh;
  Exl3Linear common;
};

}  // namespace samebits::bench
