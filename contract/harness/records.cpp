#include "harness/records.hpp"

#include <nlohmann/json.hpp>
#include <unistd.h>

#include <fstream>

#include "core/refuse.hpp"

namespace samebits::contract {

namespace fs = std::filesystem;

Record parse_record(std::string_view json) {
  try {
    return nlohmann::json::parse(json).get<Record>();
  } catch (const nlohmann::json::exception& error) {
    refuse("a file in contract/records is damaged: {}", error.what());
  }
}

void require_writable(const fs::path& path) {
  if (fs::exists(path) && !fs::is_regular_file(path))
    refuse("cannot write {}: it is not a regular file", path.string());
  const fs::path folder = fs::weakly_canonical(fs::absolute(path)).parent_path();
  if (!fs::is_directory(folder) || access(folder.c_str(), W_OK) != 0) {
    refuse("cannot write {}: its folder is missing or read-only", path.string());
  }
}

void write_record(const Record& record, const fs::path& path) {
  require_writable(path);
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  const fs::path draft = fmt::format("{}.{}.part", target.string(), getpid());
  std::ofstream file(draft);
  file << nlohmann::json(record).dump(1) << '\n';
  file.close();
  if (!file) {
    fs::remove(draft);
    refuse("cannot write {}", path.string());
  }
  fs::rename(draft, target);
}

}  // namespace samebits::contract
