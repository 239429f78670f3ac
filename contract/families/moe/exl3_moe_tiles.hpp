// EXL3 experts in tiles of 8 rows, which decode every weight again for each: the form that the shipped tall
// tiles replace. The benchmark times it too.
#pragma once

#include "samebits/moe.hpp"

namespace samebits::contract {

// These take the workspace that plan() asks for.
void launch_8_row_tiles(const Exl3Moe& op, const Launch& launch);

// Each tile looks up the expert of the tile after it.
void launch_8_row_tiles_of_neighbours(const Exl3Moe& op, const Launch& launch);

// Tall tiles that sum all of K in one chain.
void launch_unsegmented_tall_tiles(const Exl3Moe& op, const Launch& launch);

}  // namespace samebits::contract
