#pragma once

#include "samebits/exl3.hpp"

namespace samebits::exl3 {

void decode_twin(const Exl3Decode& op);
void linear_twin(const Exl3Linear& op);

}  // namespace samebits::exl3
