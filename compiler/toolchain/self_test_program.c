/* An artifact's self-test, for a device that has no Python: self_test [FOLDER]. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define open_library(path) LoadLibraryA(path)
#define find_function(library, name) (void*)GetProcAddress(library, name)
#define why_not() "Windows refused it"
#else
#include <dlfcn.h>
#define open_library(path) dlopen(path, RTLD_NOW)
#define find_function dlsym
#define why_not dlerror
#endif

enum { PASSED = 0, CANNOT_RUN = 3, FAILED = 4 };

static void say(const char* line) { puts(line); }

static int folder_length(const char* path) {
  int length = strlen(path);
  while (length && path[length - 1] != '/' && path[length - 1] != '\\') length--;
  return length;
}

int main(int argc, char** argv) {
  char folder[4096], runtime[sizeof folder + 32];
  snprintf(folder, sizeof folder, "%.*s.", folder_length(argv[0]), argv[0]);
  if (argc > 1) snprintf(folder, sizeof folder, "%s", argv[1]);
  snprintf(runtime, sizeof runtime, "%s/" NEO_RUNTIME_NAME, folder);

  void* library = open_library(runtime);
  int (*self_test)(const char*, void (*)(const char*), bool*) = library ? find_function(library, "NeoSelfTest") : NULL;
  const char* (*last_error)(void) = self_test ? find_function(library, "DLRGetLastError") : NULL;
  if (!last_error) return fprintf(stderr, "Cannot load %s: %s.\n", runtime, why_not()), CANNOT_RUN;
  bool passed;
  if (self_test(folder, say, &passed)) return fprintf(stderr, "%s\n", last_error()), CANNOT_RUN;
  return passed ? PASSED : FAILED;
}
