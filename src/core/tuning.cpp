// The table in use.
#include "samebits/tuning.hpp"

#include <atomic>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "core/refuse.hpp"
#include "core/text_file.hpp"
#include "core/tuning_table.hpp"

namespace samebits {

extern const std::string_view kH100TuningTable;  // The build makes it from tuning_h100.txt.

namespace {

constexpr const char* kVariable = "SAMEBITS_TUNING_TABLE";

std::atomic<const TuningTable*> active{nullptr};

// Another thread may be reading any table that was ever in use, even while the program exits.
const TuningTable* keep_forever(TuningTable table) {
  static std::mutex mutex;
  static auto* const tables = new std::deque<TuningTable>;
  const std::scoped_lock lock(mutex);
  return &tables->emplace_back(std::move(table));
}

const TuningTable* built_in() {
  static const TuningTable* const table =
      keep_forever(TuningTable::parse(kH100TuningTable, "tuning_h100.txt"));
  return table;
}

const TuningTable* from_file(const std::filesystem::path& file) {
  TuningTable table = TuningTable::parse(read_text_file(file), file.string());
  table.fill_from(*built_in());
  return keep_forever(std::move(table));
}

const TuningTable* from_environment() {
  const char* file = std::getenv(kVariable);
  if (file == nullptr || *file == '\0') return built_in();
  try {
    return from_file(file);
  } catch (const InvalidArgument& error) {
    refuse("{}: {}", kVariable, error.what());
  }
}

}  // namespace

const TuningTable& active_tuning_table() {
  if (const TuningTable* table = active.load()) return *table;
  static const TuningTable* const initial = from_environment();
  const TuningTable* none = nullptr;
  active.compare_exchange_strong(none, initial);
  return *active.load();
}

void load_tuning_table(const std::filesystem::path& file) { active = from_file(file); }
void unload_tuning_table() { active = built_in(); }
std::string tuning_table_card() { return active_tuning_table().card(); }

}  // namespace samebits
