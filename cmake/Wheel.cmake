# The native files of the wheel: the target samebits_wheel, and the install component `wheel`.
#
# The extension and both programs need the kernels, so here they share one private library. The kernels of the
# contract and the benchmark go into it too, since a kernel and the code that launches it must have one CUDA runtime.
samebits_relink(samebits_wheel_library SHARED samebits samebits_contract samebits_bench)
target_link_libraries(samebits_wheel_library PRIVATE samebits_contract ${CMAKE_DL_LIBS})
# Symbol versions keep it apart from a libsamebits.so in the same process.
target_link_options(samebits_wheel_library PRIVATE
                    LINKER:--exclude-libs,ALL,--default-symver,-Bsymbolic-functions,--no-undefined)
set_target_properties(samebits_wheel_library PROPERTIES OUTPUT_NAME samebits-python)

nanobind_add_module(samebits_wheel_extension NB_SUPPRESS_WARNINGS $<TARGET_OBJECTS:samebits_python>)
add_dependencies(samebits_wheel_extension samebits_python)
target_link_options(samebits_wheel_extension PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(samebits_wheel_extension PROPERTIES OUTPUT_NAME _native LINKER_LANGUAGE CXX)

set(wheel_users samebits_wheel_extension)
foreach(program contract bench)
  samebits_relink(samebits_wheel_${program} EXECUTABLE samebits-${program})
  set_target_properties(samebits_wheel_${program} PROPERTIES OUTPUT_NAME samebits-${program})
  list(APPEND wheel_users samebits_wheel_${program})
endforeach()
foreach(target IN LISTS wheel_users)
  target_link_libraries(${target} PRIVATE samebits_wheel_library fmt::fmt)
endforeach()

set(wheel_targets samebits_wheel_library ${wheel_users})
set(wheel_folder ${CMAKE_CURRENT_BINARY_DIR}/wheel)
set_target_properties(${wheel_targets} PROPERTIES EXCLUDE_FROM_ALL ON INSTALL_RPATH $ORIGIN
                      LIBRARY_OUTPUT_DIRECTORY ${wheel_folder} RUNTIME_OUTPUT_DIRECTORY ${wheel_folder})
add_custom_target(samebits_wheel DEPENDS ${wheel_targets})
install(TARGETS ${wheel_targets} DESTINATION samebits COMPONENT wheel EXCLUDE_FROM_ALL)

# Distributions differ in fmt's version, so a shared one travels along.
get_target_property(fmt_type fmt::fmt TYPE)
if(fmt_type STREQUAL "SHARED_LIBRARY")
  install(PROGRAMS $<TARGET_FILE:fmt::fmt> RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt> DESTINATION samebits
          COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
