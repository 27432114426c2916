cmake_minimum_required(VERSION 3.18)

file(STRINGS ../src/cobia/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(cobia VERSION ${version} LANGUAGES CXX)

option(COBIA_BARACUDA_NAMES "Also export the 120 functions as baracuda_kernels_*" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE MinSizeRel)  # The time of a call is cuDNN's, and this builds faster.
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(cobia SHARED
  src/abi.cpp src/conv.cpp src/engines.cpp src/graph.cpp src/libraries.cpp src/problem.cpp src/session.cpp)
set_target_properties(cobia PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 1
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)
# errata.def, the table of refused engines, is the Python package's.
target_include_directories(cobia PUBLIC include PRIVATE ${PROJECT_BINARY_DIR} ../src/cobia/cuda/tuning)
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
install(TARGETS cobia)
install(FILES include/cobia.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/cobia.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
