cmake_minimum_required(VERSION 3.18)

file(STRINGS ../src/cobia/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(cobia VERSION ${version} LANGUAGES CXX)

option(COBIA_BARACUDA_NAMES "Also export the 120 functions as baracuda_kernels_*" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE MinSizeRel)  # The time of a call is CUDA's, and this builds faster.
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

# Both are headers alone. `make` unpacks them into build/headers if the system has none.
set(unpacked ${PROJECT_SOURCE_DIR}/../build/headers/usr/include)
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp PATHS ${unpacked})
find_path(XXHASH_INCLUDE_DIR xxhash.h PATHS ${unpacked})
if(NOT JSON_INCLUDE_DIR OR NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "cobia needs the headers of nlohmann/json and xxHash 0.8: nlohmann-json3-dev and "
    "libxxhash-dev in Debian, or nlohmann_json and xxhash in conda-forge. On Debian, `make capi` gets them.")
endif()

set(layers abi conv engines graph libraries problem session)
set(runtime abi container cublaslt_call cudnn_call instance launch manifest program)
list(TRANSFORM layers REPLACE ".+" "src/\\0.cpp")
list(TRANSFORM runtime REPLACE ".+" "src/runtime/\\0.cpp")
set_source_files_properties(${layers} PROPERTIES UNITY_GROUP layers)
set_source_files_properties(${runtime} PROPERTIES UNITY_GROUP runtime)
set_source_files_properties(src/runtime/checksum.cpp PROPERTIES COMPILE_OPTIONS -O2)

add_library(cobia SHARED ${layers} ${runtime} src/runtime/checksum.cpp)
add_library(cobia::cobia ALIAS cobia)
set_target_properties(cobia PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 1
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(cobia PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# errata.def, the table of refused engines, is the Python package's.
target_include_directories(cobia PRIVATE src ${PROJECT_BINARY_DIR} ../src/cobia/cuda/tuning)
target_include_directories(cobia SYSTEM PRIVATE ${JSON_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_compile_definitions(cobia PRIVATE COBIA_VERSION="${PROJECT_VERSION}")
target_compile_options(cobia PRIVATE -Wall -Wextra)
target_link_libraries(cobia PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The map hides the standard library's templates. Threads call back as they end, so dlclose must not unload it.
target_link_options(cobia PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map LINKER:-z,nodelete LINKER:-z,defs)

file(READ src/kernels.ptx ptx)
file(CONFIGURE OUTPUT kernels.ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/kernels.ptx)

if(COBIA_BARACUDA_NAMES)
  foreach(family conv conv_transpose max_pool avg_pool)
    set(directions fw bw_data bw_filter)
    if(family MATCHES pool)
      set(directions fw bw)
    endif()
    foreach(n 1 2 3)
      foreach(direction ${directions})
        foreach(dtype f32 f64 f16 bf16)
          set(name ${family}_${n}d_${direction}_${dtype}_run)
          target_link_options(cobia PRIVATE -Wl,--defsym=baracuda_kernels_${name}=cobia_${name})
        endforeach()
      endforeach()
    endforeach()
  endforeach()
endif()

# Paths in the pkg-config file are relative to it, so that an installation can move.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cobia.pc.in cobia.pc @ONLY)
write_basic_package_version_file(cobiaConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/cobia)
install(TARGETS cobia EXPORT cobia)
install(EXPORT cobia NAMESPACE cobia:: FILE cobiaConfig.cmake DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/cobiaConfigVersion.cmake DESTINATION ${package})
install(FILES include/cobia.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/cobia.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
