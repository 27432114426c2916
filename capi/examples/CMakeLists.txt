# Against an installed library: cmake -S capi/examples -B build/examples -DCMAKE_PREFIX_PATH=~/.local
cmake_minimum_required(VERSION 3.18)
project(cobia_examples LANGUAGES C)
find_package(cobia REQUIRED)

foreach(example classify generate stream_mimi)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE cobia::cobia m)
endforeach()
