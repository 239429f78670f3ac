// What every C function does at the edge of the library: checking its caller, and catching exceptions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "samebits/error.hpp"
#include "samebits/samebits.h"

namespace samebits::capi {

// The way to an argument, such as exl3_linears, layers, 2, x. It becomes text only in an error.
struct Place {
  std::string_view name;
  const Place* parent = nullptr;
  std::size_t index = 0;  // In the parent's list, if there is no name.

  // Throws InvalidArgument: "exl3_linears: layers[2].x " and `problem`.
  [[noreturn]] void refuse(std::string_view problem) const;
  // Likewise, for a failure with another status.
  [[noreturn]] void fail(samebits_status status, std::string_view problem) const;
};

// Sets the thread's last error from the exception that is being handled.
samebits_status report_current_exception() noexcept;

template <class Body>
samebits_status guarded(const Body& body) noexcept {
  try {
    body();
    return SAMEBITS_OK;
  } catch (...) {
    return report_current_exception();
  }
}

void require_pointer(const Place& function, std::string_view name, const void* pointer);
void check_numerics(const Place& place, std::uint32_t version);

// Once this passes, the header's kind and size mean what they mean here.
void check_versions(const Place& place, const samebits_header* header);

struct StructFacts {
  std::string_view name;
  samebits_kind kind;
  std::size_t first_size;
  std::size_t size;
};

// Checks versions, kind and size.
void check_header(const Place& place, const samebits_header* header, const StructFacts& facts);

// A C string that lives as long as the program. For texts of which there are few.
const char* lasting_text(std::string_view text);

}  // namespace samebits::capi
