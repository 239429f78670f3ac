#include "capi/boundary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <new>
#include <set>

#include "samebits/op.hpp"

namespace samebits::capi {
namespace {

static_assert(SAMEBITS_NUMERICS_VERSION == kNumericsVersion);

// Not a string, so that reporting a failure cannot fail.
thread_local std::array<char, 2048> last_error{};

struct StatusError : Error {
  StatusError(samebits_status code, const std::string& text) : Error(text), status(code) {}

  samebits_status status;
};

samebits_status report(samebits_status status, std::string_view text) noexcept {
  text.remove_suffix(text.size() - std::min(text.size(), last_error.size() - 1));
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  *std::replace_copy_if(text.begin(), text.end(), last_error.begin(), is_control, ' ') = '\0';
  return status;
}

std::string path_of(const Place& place) {
  if (place.parent == nullptr) return fmt::format("{}:", place.name);
  if (place.name.empty()) return fmt::format("{}[{}]", path_of(*place.parent), place.index);
  return fmt::format("{}{}{}", path_of(*place.parent), place.parent->parent == nullptr ? ' ' : '.',
                     place.name);
}

// A struct that is the call's main argument has no name of its own.
[[noreturn]] void fail_struct(const Place& place, samebits_status status, std::string_view problem) {
  place.fail(status, fmt::format("{}{}", place.parent == nullptr ? "the struct " : "", problem));
}

}  // namespace

void Place::refuse(std::string_view problem) const { fail(SAMEBITS_INVALID_ARGUMENT, problem); }

void Place::fail(samebits_status status, std::string_view problem) const {
  throw StatusError(status, fmt::format("{} {}", path_of(*this), problem));
}

samebits_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const StatusError& error) {
    return report(error.status, error.what());
  } catch (const InvalidArgument& error) {
    return report(SAMEBITS_INVALID_ARGUMENT, error.what());
  } catch (const DeviceError& error) {
    return report(SAMEBITS_DEVICE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return report(SAMEBITS_FAILURE, "out of host memory");
  } catch (const std::exception& error) {
    return report(SAMEBITS_FAILURE, error.what());
  } catch (...) {
    return report(SAMEBITS_FAILURE, "an unknown exception");
  }
}

void require_pointer(const Place& function, std::string_view name, const void* pointer) {
  if (pointer == nullptr) Place{name, &function}.refuse("is a null pointer");
}

void check_numerics(const Place& place, std::uint32_t version) {
  if (version >= 1 && version <= SAMEBITS_NUMERICS_VERSION) return;
  place.fail(SAMEBITS_NUMERICS_MISMATCH,
             fmt::format("asks for numerics version {}, which this library lacks: its newest is {}", version,
                         SAMEBITS_NUMERICS_VERSION));
}

void check_versions(const Place& place, const samebits_header* header) {
  if (header == nullptr) fail_struct(place, SAMEBITS_INVALID_ARGUMENT, "is a null pointer");
  if (header->abi_version == 0)
    fail_struct(place, SAMEBITS_ABI_MISMATCH, "was not set up with SAMEBITS_INIT");
  if (header->abi_version != SAMEBITS_ABI_VERSION) {
    fail_struct(
        place, SAMEBITS_ABI_MISMATCH,
        fmt::format("is for ABI {}, but this library has ABI {}", header->abi_version, SAMEBITS_ABI_VERSION));
  }
  check_numerics(place, header->numerics_version);
}

void check_header(const Place& place, const samebits_header* header, const StructFacts& facts) {
  check_versions(place, header);
  if (header->kind != facts.kind) {
    fail_struct(
        place, SAMEBITS_INVALID_ARGUMENT,
        fmt::format("was set up as kind {}, but {} is kind {}", header->kind, facts.name, facts.kind));
  }
  if (header->size > facts.size) {
    fail_struct(
        place, SAMEBITS_ABI_MISMATCH,
        fmt::format("has {} bytes, but {} has {}: it is another struct, or from a later release than {}",
                    header->size, facts.name, facts.size, samebits_version()));
  }
  if (header->size < facts.first_size || header->size % alignof(void*) != 0) {
    fail_struct(place, SAMEBITS_ABI_MISMATCH,
                fmt::format("has {} bytes, which {} had in no release", header->size, facts.name));
  }
}

const char* lasting_text(std::string_view text) {
  static std::mutex mutex;
  static auto* const texts = new std::set<std::string, std::less<>>;  // Outlives threads that run at exit.
  const std::scoped_lock lock(mutex);
  const auto found = texts->find(text);
  return (found != texts->end() ? found : texts->emplace(text).first)->c_str();
}

}  // namespace samebits::capi

const char* samebits_version() { return SAMEBITS_VERSION; }
uint32_t samebits_abi_version() { return SAMEBITS_ABI_VERSION; }
uint32_t samebits_numerics_version() { return SAMEBITS_NUMERICS_VERSION; }
const char* samebits_last_error() { return samebits::capi::last_error.data(); }
