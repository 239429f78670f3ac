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

// The build makes these from the text files of the same names.
extern const std::string_view kH100TuningTable;
extern const std::string_view kPortableTuningTable;

namespace {

constexpr const char* kVariable = "SAMEBITS_TUNING_TABLE";

struct Tables {
  TuningTable hopper;
  TuningTable portable;
};

std::atomic<const Tables*> active{nullptr};

// Another thread may be reading any table that was ever in use, even while the program exits.
const Tables* keep_forever(Tables tables) {
  static std::mutex mutex;
  static auto* const kept = new std::deque<Tables>;
  const std::scoped_lock lock(mutex);
  return &kept->emplace_back(std::move(tables));
}

const Tables* built_in() {
  static const Tables* const tables =
      keep_forever({TuningTable::parse(kH100TuningTable, "tuning_h100.txt"),
                    TuningTable::parse(kPortableTuningTable, "tuning_portable.txt")});
  return tables;
}

const Tables* from_file(const std::filesystem::path& file) {
  const TuningTable loaded = TuningTable::parse(read_text_file(file), file.string());
  Tables tables{loaded, loaded};
  tables.hopper.fill_from(built_in()->hopper);
  tables.portable.fill_from(built_in()->portable);
  return keep_forever(std::move(tables));
}

const Tables* from_environment() {
  const char* file = std::getenv(kVariable);
  if (file == nullptr || *file == '\0') return built_in();
  try {
    return from_file(file);
  } catch (const InvalidArgument& error) {
    refuse("{}: {}", kVariable, error.what());
  }
}

const Tables& active_tables() {
  if (const Tables* tables = active.load()) return *tables;
  static const Tables* const initial = from_environment();
  const Tables* none = nullptr;
  active.compare_exchange_strong(none, initial);
  return *active.load();
}

}  // namespace

const TuningTable& active_tuning_table(KernelSet set) {
  return set == KernelSet::hopper ? active_tables().hopper : active_tables().portable;
}

void load_tuning_table(const std::filesystem::path& file) { active = from_file(file); }
void unload_tuning_table() { active = built_in(); }
std::string tuning_table_card() { return active_tables().hopper.card(); }

}  // namespace samebits
