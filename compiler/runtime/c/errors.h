/* The calling thread's last error. */
#ifndef NEO_ERRORS_H_
#define NEO_ERRORS_H_

#include <stddef.h>
#include <stdint.h>

#include "dlr.h"

/* Records the status and the message, and returns -1. */
__attribute__((format(printf, 2, 3))) int neo_fail(enum NeoStatus status, const char* format, ...);
static inline int neo_out_of_memory(void) { return neo_fail(NEO_NO_RESOURCES, "Out of memory."); }

#define NEED(pointer) \
  if (!(pointer)) return neo_fail(NEO_BAD_CALL, "%s was given a null pointer.", __func__)

/* Appends to a string, as far as it fits. */
__attribute__((format(printf, 3, 4))) void neo_append(char* text, size_t capacity, const char* format, ...);

#endif
