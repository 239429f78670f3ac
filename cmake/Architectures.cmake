# Tells src/models/architecture.cpp of the architectures, which are the other files of its folder.
cmake_path(SET models NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../src/models)
file(GLOB architectures RELATIVE ${models} CONFIGURE_DEPENDS ${models}/*.cpp)
list(REMOVE_ITEM architectures architecture.cpp)
list(TRANSFORM architectures REPLACE "(.+)\\.cpp" "X(\\1)")
list(JOIN architectures " " architectures)
set_source_files_properties(${models}/architecture.cpp PROPERTIES COMPILE_DEFINITIONS "SAMEBITS_ARCHITECTURES=${architectures}")
