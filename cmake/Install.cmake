# What `cmake --install` gives: the shared library, its headers, the native programs, and descriptions for
# find_package and pkg-config. The tree can be moved afterwards.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS samebits_shared EXPORT samebits INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/samebits TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
if(PROJECT_IS_TOP_LEVEL)
  install(TARGETS samebits-contract samebits-bench)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/samebits)
install(EXPORT samebits NAMESPACE samebits:: FILE samebits-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(samebits-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/samebits-config.cmake ${PROJECT_BINARY_DIR}/samebits-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/samebits.pc.in samebits.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/samebits.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
