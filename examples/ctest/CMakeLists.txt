# Runs each RDMA test under Verbena, where it is installed, and otherwise on the machine's own card.
cmake_minimum_required(VERSION 3.22)
project(rdma_tests NONE)
enable_testing()
find_program(VERBENA verbena)

# Each test has a fabric of its own, so `ctest -j` can run those that use the same rdma_cm port.
function(add_rdma_test name)
  if(VERBENA)
    set(launcher ${VERBENA} run --fabric ${name} --expect-traffic --)
  endif()
  add_test(NAME ${name} COMMAND ${launcher} ${ARGN})
endfunction()

foreach(size 64 9000)
  set(rping "rping -a 127.0.0.1 -C 10 -V -S ${size}")
  add_rdma_test(ping-${size} sh -c "${rping} -s & sleep 1 && ${rping} -c && wait $!")
endforeach()
