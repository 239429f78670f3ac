#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "samebits/exl3.hpp"

namespace samebits {

// One to three Exl3Linear calls whose inputs have one shape, such as query, key and value, with the bits of
// those calls. They share launches, which with few rows are most of their time. The workspace grows with the
// rows, up to 8,192. No output may overlap another, or anything that a layer reads.
struct Exl3Linears {
  static constexpr std::string_view kName = "exl3_linears";
  static constexpr std::size_t kMaxLayers = 3;

  std::vector<Exl3Linear> layers;
};

}  // namespace samebits
