/* The runtime, as one translation unit. Each part uses those before it. */
#include "threads.c"
#include "copy.c"
#include "tile.c"
#include "map.c"
#include "narrow.c"
#include "reduce.c"
#include "outputs.c"
#include "script.c"
