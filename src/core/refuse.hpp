#pragma once

#include <fmt/core.h>

#include <utility>

#include "samebits/error.hpp"

namespace samebits {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InvalidArgument(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace samebits
