# The contract is a library, which the tests use too, and a program. Neither is part of libsamebits.
set(hashes ${CMAKE_CURRENT_SOURCE_DIR}/records/h100-hashes.json)
set(resources ${CMAKE_CURRENT_SOURCE_DIR}/records/resources.json)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
set(script ${PROJECT_SOURCE_DIR}/cmake/EmbedRecords.cmake)
set(toolchain "")
if(SAMEBITS_HAS_CUDA)
  set(toolchain "nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
endif()
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DOBJECTS=$<FILTER:$<TARGET_OBJECTS:samebits>,INCLUDE,\\.cu\\.o$>" -DHASHES=${hashes}
          -DRESOURCES=${resources} -DTOOLCHAIN=${toolchain} -DOUTPUT=${embedded} -P ${script}
  DEPENDS samebits ${hashes} ${resources} ${script}
  COMMENT "Embedding the contract's records"
  VERBATIM)

samebits_glob_sources(sources)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
add_library(samebits_contract STATIC ${sources} ${embedded})
target_include_directories(samebits_contract PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(samebits_contract PUBLIC samebits samebits_flags fmt::fmt PRIVATE nlohmann_json::nlohmann_json)
# These wait on the compiler far longer than they run.
set(quick_to_compile ${sources} main.cpp)
list(FILTER quick_to_compile EXCLUDE REGEX "\\.cu$|/(tensors|session)\\.cpp$")
set_source_files_properties(${quick_to_compile} PROPERTIES COMPILE_OPTIONS -O1)

add_executable(samebits-contract main.cpp)
target_link_libraries(samebits-contract PRIVATE samebits_contract CLI11::CLI11)
# With a copy of a shared fmt beside it, the program runs on a machine that has only the C++ runtime and OpenSSL.
get_target_property(fmt_type fmt::fmt TYPE)
if(fmt_type STREQUAL "SHARED_LIBRARY")
  set_target_properties(samebits-contract PROPERTIES BUILD_RPATH $ORIGIN)
  add_custom_command(TARGET samebits-contract POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:fmt::fmt>
                                                                 $<TARGET_SONAME_FILE_NAME:fmt::fmt>)
endif()

add_custom_target(record-resources COMMAND samebits-contract --record-resources ${resources} VERBATIM)
