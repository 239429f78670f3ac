# libsamebits.so, which is what other projects link. It is made of the static library's objects.
set(c_header ${PROJECT_SOURCE_DIR}/include/samebits/samebits.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${c_header})
file(STRINGS ${c_header} definition REGEX "^#define SAMEBITS_ABI_VERSION ")
string(REGEX MATCH "[0-9]+$" abi_version "${definition}")
set(exports ${PROJECT_BINARY_DIR}/exports.map)
configure_file(${CMAKE_CURRENT_LIST_DIR}/exports.map.in ${exports} @ONLY)

samebits_relink(samebits_shared SHARED samebits)
add_library(samebits::samebits ALIAS samebits_shared)
set_target_properties(samebits_shared PROPERTIES OUTPUT_NAME samebits EXPORT_NAME samebits LINK_DEPENDS ${exports}
                                                 SOVERSION ${abi_version})
target_link_libraries(samebits_shared PRIVATE samebits)
target_link_options(samebits_shared PRIVATE LINKER:--version-script=${exports},-Bsymbolic-functions,--no-undefined)
target_include_directories(samebits_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# A project that enables only C has no C++ compiler to ask this of.
target_compile_features(samebits_shared INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
