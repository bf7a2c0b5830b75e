/* Windows 10 and later. Paths are UTF-8. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "errors.h"
#include "libc.h"
#include "os.h"

#define MAX_READ (1u << 30)

/* Files */

static const wchar_t* widen(wchar_t* wide, const char* path) {
  return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, OS_MAX_PATH) ? wide : L"";
}

static DWORD attributes(const char* path) {
  wchar_t wide[OS_MAX_PATH];
  return GetFileAttributesW(widen(wide, path));
}

bool os_exists(const char* path) { return attributes(path) != INVALID_FILE_ATTRIBUTES; }
bool os_is_folder(const char* path) { return os_exists(path) && attributes(path) & FILE_ATTRIBUTE_DIRECTORY; }

bool os_list_folder(const char* path, bool (*visit)(const char* name, void* context), void* context) {
  char text[OS_MAX_PATH];
  wchar_t wide[OS_MAX_PATH];
  WIN32_FIND_DATAW entry;
  snprintf(text, sizeof text, "%s/*", path);
  HANDLE search = FindFirstFileW(widen(wide, text), &entry);
  if (search == INVALID_HANDLE_VALUE) return false;
  bool found;
  do {
    found = WideCharToMultiByte(CP_UTF8, 0, entry.cFileName, -1, text, sizeof text, NULL, NULL) && visit(text, context);
  } while (!found && FindNextFileW(search, &entry));
  FindClose(search);
  return found;
}

/* Always a copy: a mapping would stop the file from being replaced or deleted. */
int os_open_file(os_file* file, const char* path, size_t copy_limit) {
  (void)copy_limit;
  wchar_t wide[OS_MAX_PATH];
  HANDLE handle = CreateFileW(widen(wide, path), GENERIC_READ, FILE_SHARE_READ, NULL, OPEN_EXISTING, 0, NULL);
  if (handle == INVALID_HANDLE_VALUE) return neo_fail(NEO_SYSTEM_FAILURE, "Cannot open %s: Windows error %lu.", path, GetLastError());
  LARGE_INTEGER length;
  size_t size = GetFileSizeEx(handle, &length) && (uint64_t)length.QuadPart <= SIZE_MAX ? length.QuadPart : 0, done = 0;
  char* data = size ? os_allocate(size) : NULL;
  for (DWORD count = 1; data && count && done < size; done += count)
    if (!ReadFile(handle, data + done, size - done < MAX_READ ? size - done : MAX_READ, &count, NULL)) count = 0;
  CloseHandle(handle);
  if (!data || done < size) {
    if (data) os_release(data, size);
    return neo_fail(NEO_NO_RESOURCES, "Cannot read %s: it is empty, or too large for the memory.", path);
  }
  *file = (os_file){data, size, -1, 0};
  return 0;
}

enum os_file_state os_check_file(const os_file* file) { return (void)file, OS_FILE_SAME; }
void os_accept_file(os_file* file) { (void)file; }
void os_drop_pages(const os_file* file) { (void)file; }

void os_close_file(os_file* file) {
  if (file->data) os_release((void*)file->data, file->size);
  file->data = NULL;
}

/* Libraries */

/* A private copy, since the loader locks the file and knows it by its path. */
void* os_open_library(const char* path, const os_file* image, const uint8_t* digest, size_t digest_bytes) {
  (void)digest, (void)digest_bytes;
  wchar_t folder[MAX_PATH + 1], copy[MAX_PATH + 1] = L"";
  HMODULE library = NULL;
  if (GetTempPathW(MAX_PATH + 1, folder) && GetTempFileNameW(folder, L"neo", 0, copy)) {
    HANDLE handle = CreateFileW(copy, GENERIC_WRITE, 0, NULL, CREATE_ALWAYS, 0, NULL);
    DWORD written = 0;
    if (handle != INVALID_HANDLE_VALUE) WriteFile(handle, image->data, image->size, &written, NULL), CloseHandle(handle);
    if (written == image->size) library = LoadLibraryW(copy);
  }
  if (library) return library;
  neo_fail(NEO_SYSTEM_FAILURE, "Cannot load %s from a copy in the temporary folder: Windows error %lu.", path, GetLastError());
  DeleteFileW(copy);
  return NULL;
}

void* os_open_system_library(const char* name) { return LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32); }
void* os_find_symbol(void* library, const char* name) { return (void*)GetProcAddress(library, name); }

void os_close_library(void* library) {
  wchar_t copy[MAX_PATH + 1];
  bool named = GetModuleFileNameW(library, copy, MAX_PATH + 1);
  FreeLibrary(library);
  if (named) DeleteFileW(copy);
}

/* Memory */

void* os_allocate(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void os_release(void* memory, size_t bytes) { (void)bytes, VirtualFree(memory, 0, MEM_RELEASE); }

/* Threads */

struct os_thread {
  HANDLE handle;
  void* (*function)(void*);
  void* argument;
};

struct os_monitor {
  SRWLOCK lock;
  CONDITION_VARIABLE condition;
};

static DWORD WINAPI run_thread(void* argument) {
  os_thread* thread = argument;
  thread->function(thread->argument);
  return 0;
}

static DWORD_PTR allowed_cpus(void) {
  DWORD_PTR process = 0, system;
  GetProcessAffinityMask(GetCurrentProcess(), &process, &system);
  return process ? process : 1;
}

os_thread* os_start_thread(void* (*function)(void*), void* argument, int cpu_rank) {
  /* A host that calls FreeLibrary must not unmap code that this thread is still in. */
  HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (void*)run_thread, &self);
  os_thread* thread = malloc(sizeof *thread);
  if (!thread) return NULL;
  *thread = (os_thread){NULL, function, argument};
  thread->handle = CreateThread(NULL, OS_THREAD_STACK, run_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  if (!thread->handle) return free(thread), NULL;
  if (cpu_rank >= 0) {
    DWORD_PTR cpus = allowed_cpus();
    for (cpu_rank %= os_usable_cpus(); cpu_rank > 0; cpu_rank--) cpus &= cpus - 1;
    SetThreadAffinityMask(thread->handle, cpus & -cpus);
  }
  return thread;
}

void os_join_thread(os_thread* thread) {
  WaitForSingleObject(thread->handle, INFINITE);
  CloseHandle(thread->handle);
  free(thread);
}

os_monitor* os_new_monitor(void) { return calloc(1, sizeof(os_monitor)); /* zero is their starting state */ }
void os_delete_monitor(os_monitor* monitor) { free(monitor); }
void os_lock(os_monitor* monitor) { AcquireSRWLockExclusive(&monitor->lock); }
void os_unlock(os_monitor* monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
void os_wait(os_monitor* monitor) { SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0); }
void os_wake_all(os_monitor* monitor) { WakeAllConditionVariable(&monitor->condition); }
void os_yield(void) { SwitchToThread(); }

/* The machine */

int64_t os_process_id(void) { return GetCurrentProcessId(); }
bool os_permit_tiles(void) { return false; }
int os_usable_cpus(void) { return __builtin_popcountll(allowed_cpus()); }

double os_seconds(void) {
  LARGE_INTEGER now, rate;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&rate);
  return (double)now.QuadPart / rate.QuadPart;
}

#endif
