#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

struct SHA256state_st;

namespace samebits {

class Sha256 {
 public:
  struct Addition {
    Sha256* hash;
    std::span<const std::byte> bytes;
  };

  Sha256();

  void add(std::span<const std::byte> bytes);
  // The same for distinct hashes. Enough additions of like length are faster together.
  static void add_each(std::span<const Addition> additions);
  // How many of a thread's `count` additions to give that at a time.
  static std::int64_t best_together(std::int64_t count);

  // Lowercase hexadecimal, of all that has been added so far.
  [[nodiscard]] std::string digest() const;

 private:
  static void add_in_lanes(std::span<const Addition> additions);

  std::unique_ptr<SHA256state_st, void (*)(SHA256state_st*)> context_;
};

}  // namespace samebits
