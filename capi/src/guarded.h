// From an exception to a status, at the edge of an exported function.
#pragma once

#include <cxxabi.h>

#include <cstdio>

#include "cobia.h"
#include "error.h"

namespace cobia {

inline thread_local char last_error[1024];

template <class Work> int32_t guarded(const char* function, Work work) {
  auto fail = [&](int32_t status, const char* reason) {
    std::snprintf(last_error, sizeof last_error, "%s: %s", function, reason);
    return status;
  };
  try {
    work();
    return COBIA_SUCCESS;
  } catch (const InvalidProblem& error) {
    return fail(COBIA_INVALID_PROBLEM, error.what());
  } catch (const InvalidFile& error) {
    return fail(COBIA_INVALID_FILE, error.what());
  } catch (const UnsupportedGpu& error) {
    return fail(COBIA_UNSUPPORTED_GPU, error.what());
  } catch (const std::exception& error) {
    return fail(COBIA_FAILURE, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being cancelled, and stopping that would abort the process.
  } catch (...) {
    return fail(COBIA_FAILURE, "a library threw an unknown exception");
  }
}

}  // namespace cobia
