#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

struct evp_md_ctx_st;

namespace samebits {

class Sha256 {
 public:
  Sha256();

  void add(std::span<const std::byte> bytes);
  // Lowercase hexadecimal. Nothing can be added afterwards.
  std::string finish();
  // What finish() would give now.
  [[nodiscard]] std::string so_far() const;

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace samebits
