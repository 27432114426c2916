/* What the examples share. They keep their arrays on the host, and so make no CUDA call of their own. */
#include <cobia.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int holds, const char* complaint) {
  if (!holds) {
    fprintf(stderr, "%s\n", complaint);
    exit(1);
  }
}

static void check(int32_t status) { require(status == COBIA_SUCCESS, cobia_last_error()); }

static void* allocate(size_t bytes) {
  void* memory = calloc(bytes + 1, 1);
  require(memory != NULL, "out of memory");
  return memory;
}

static int32_t entry_named(const cobia_program* program, const char* name) {
  int32_t entry = cobia_program_find_entry(program, name);
  if (entry < 0) fprintf(stderr, "the program has no entry point %s: ", name);
  require(entry >= 0, "it is another kind of model");
  return entry;
}
