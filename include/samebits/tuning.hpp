// The table of measured winners that dispatch consults. An H100's is built in, and `samebits bench --sweep`
// writes one for any card. A table changes the speed of a call, and never a bit of its result.
//
// If SAMEBITS_TUNING_TABLE names a file, that table is loaded when dispatch first needs one.
// These functions may be called while other threads run ops. A captured graph keeps the variants it had.
#pragma once

#include <filesystem>
#include <string>

namespace samebits {

// From now on, and on every GPU, the shapes in `file` take its variants; other shapes keep the built-in
// table's. Throws InvalidArgument, naming the line, and then leaves the table in use as it was.
void load_tuning_table(const std::filesystem::path& file);

// Goes back to the built-in table alone.
void unload_tuning_table();

// The card on which the table in use was swept, such as "NVIDIA H100 80GB HBM3".
std::string tuning_table_card();

}  // namespace samebits
