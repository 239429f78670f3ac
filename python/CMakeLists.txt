find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE bindings CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(samebits_python NB_SUPPRESS_WARNINGS NOMINSIZE ${bindings})
target_link_libraries(samebits_python PRIVATE samebits samebits_flags)
target_include_directories(samebits_python SYSTEM PRIVATE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(samebits_python PRIVATE SAMEBITS_VERSION="${PROJECT_VERSION}")
# Keeps our static CUDA runtime apart from any other in the process.
target_link_options(samebits_python PRIVATE LINKER:--exclude-libs,ALL)
set(package ${CMAKE_CURRENT_BINARY_DIR}/samebits)
set_target_properties(samebits_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})

include(${PROJECT_SOURCE_DIR}/cmake/Wheel.cmake)

if(NOT SKBUILD)
  # With links to the sources beside the extension, the package can be imported from the build tree.
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/samebits samebits/*)
  list(REMOVE_ITEM sources __pycache__)
  file(MAKE_DIRECTORY ${package})
  foreach(source IN LISTS sources)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/samebits/${source} ${package}/${source} SYMBOLIC)
  endforeach()
  foreach(program samebits-contract samebits-bench)
    get_target_property(folder ${program} BINARY_DIR)
    file(CREATE_LINK ${folder}/${program} ${package}/${program} SYMBOLIC)
  endforeach()
endif()
