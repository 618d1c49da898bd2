find_package(GTest REQUIRED)
find_library(LIBIBVERBS ibverbs REQUIRED)
find_library(LIBPCAP pcap REQUIRED)
find_library(LIBISAL isal REQUIRED)

# A suite is a folder. Its files are small beside GoogleTest's headers, so they compile as one.
function(add_suite name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  set_target_properties(${name}_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name}_tests PRIVATE -O0)
  target_include_directories(${name}_tests PRIVATE .)
  target_link_libraries(${name}_tests PRIVATE GTest::gtest_main ${ARGN})
endfunction()

add_suite(unit verbena_engine ${LIBPCAP} ${LIBISAL})
target_compile_definitions(unit_tests PRIVATE CAPTURES="${CMAKE_CURRENT_SOURCE_DIR}/captures")
add_test(NAME unit COMMAND unit_tests)

file(GLOB simulator_sources CONFIGURE_DEPENDS simulator/*.cpp)
add_library(simulator STATIC ${simulator_sources})
target_include_directories(simulator PUBLIC .)
target_link_libraries(simulator PUBLIC verbena_engine)
add_suite(transport simulator)
add_test(NAME transport COMMAND transport_tests)

# An ordinary verbs program, linked with the system's library and run on each link.
add_suite(verbs ${LIBIBVERBS})
function(add_run name suite)
  add_test(NAME ${name} COMMAND verbena run --fabric ${name} --expect-traffic ${ARGN} --
                                $<TARGET_FILE:${suite}_tests>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 RESOURCE_LOCK processors)
endfunction()
add_run(verbs-local verbs --device first --device second)
add_run(verbs-wire verbs --device first --device second --wire)
add_run(verbs-ib verbs --device first --device second --link ib)

# Real programs and independent judges, driven by pytest. They cannot load a sanitized library.
if(NOT VERBENA_SANITIZE)
  add_executable(read_tree programs/read_tree.cpp)
  add_executable(load_verbs programs/load_verbs.cpp)
  file(GENERATE OUTPUT empty.cpp CONTENT "")
  add_library(empty_plugin MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  set_target_properties(load_verbs PROPERTIES BUILD_RPATH $ORIGIN/../lib)
endif()
