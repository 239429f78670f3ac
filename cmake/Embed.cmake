# Compiles a text file into `target` as `extern const std::string_view samebits::<symbol>`.
function(samebits_embed_text target symbol file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  file(CONFIGURE OUTPUT ${symbol}.cpp @ONLY CONTENT [[
#include <string_view>
namespace samebits {
extern const std::string_view @symbol@{R"embedded(@text@)embedded"};
}
]])
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.cpp)
endfunction()
