// Apart from the rest, to be compiled for speed.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "container.h"

uint64_t cobia::runtime::checksum(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }
