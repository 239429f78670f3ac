// How a variant strings the stages together, and shares out its workspace.
#pragma once

#include <cstddef>
#include <functional>

#include "ops/exl3/stages.hpp"

namespace samebits::exl3 {

struct Route {
  InputLayout layout;
  int tile_rows;
  bool transforms_input;  // The product does, so that no kernel runs before it.
  bool splits;            // The product leaves partials for the output transform.
};

using Product = std::function<void(Jobs, const Launch&)>;

// At most the size of Q in f16: a call with more rows than that allows is run in parts.
std::size_t workspace_bytes(const Problem& problem, const Route& route);

void launch_route(const Problem& problem, const Route& route, const Product& product, const Launch& launch);

// The same for layers that share their launches, and take all of their rows at once.
std::size_t workspace_bytes_together(std::span<const Problem> problems, const Route& route);
void launch_together(std::span<const Problem> problems, const Route& route, const Product& product,
                     const Launch& launch);

}  // namespace samebits::exl3
