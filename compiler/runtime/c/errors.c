#include "errors.h"

#include <stdarg.h>

#include "libc.h"

static _Thread_local char last_error[2048];
static _Thread_local enum NeoStatus last_status;

int neo_fail(enum NeoStatus status, const char* format, ...) {
  last_status = status;
  char text[sizeof last_error];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);

  /* DLR's Python client decodes this as ASCII. */
  last_error[0] = 0;
  for (const unsigned char* c = (unsigned char*)text; *c; c++)
    neo_append(last_error, sizeof last_error, *c >= ' ' && *c <= '~' ? "%c" : "\\x%02x", *c);
  return -1;
}

void neo_append(char* text, size_t capacity, const char* format, ...) {
  size_t used = strlen(text);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text + used, capacity - used, format, arguments);
  va_end(arguments);
}

const char* DLRGetLastError(void) { return last_error; }

int NeoGetLastStatus(void) { return last_status; }
