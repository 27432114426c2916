// Runs a row program. The prelude defines `program`, from the parts in row_program.cuh.
#include "row_program.cuh"

INLINE void program(const Team& team);

KERNEL(THREADS, BLOCKS) row_program(const Operands operands, const Params p) {
  pdl_wait();
  program(Team(operands, p));
}
