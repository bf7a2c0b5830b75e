#ifndef NEO_CPU_FEATURES_H_
#define NEO_CPU_FEATURES_H_

#include <stdbool.h>

/* By the names in the compiler's target table. A name that is not known here is taken to be missing. */
bool neo_cpu_has(const char* feature);
/* A better level has a higher rank. Fails, with -1, for a name that is not a level's. */
int neo_level_rank(const char* level);

#endif
