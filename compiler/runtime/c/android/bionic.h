/* The part of Android's C library that the runtime uses, all present from API level 21. `stubs.c` lists the same.
 * Constants and `struct stat` are the kernel's. Opaque types are at least as large as on any Android. */
#ifndef NEO_BIONIC_H_
#define NEO_BIONIC_H_

#include <asm/stat.h>
#include <limits.h>
#include <linux/auxvec.h>
#include <linux/errno.h>
#include <linux/fcntl.h>
#include <linux/mman.h>
#include <linux/stat.h>
#include <linux/time.h>
#include <stdarg.h>
#include <stddef.h>

#ifndef __LP64__
#define stat stat64
#define fstat fstat64
#endif

#define errno (*__errno())
#define F_OK 0
#define MAP_FAILED ((void*)-1)
#define RTLD_LOCAL 0
#define RTLD_NOW (sizeof(long) == 8 ? 2 : 0)
#define SIG_SETMASK 2
#define SIGILL 4
#define SIGBUS 7
#define SIGFPE 8
#define SIGSEGV 11
#define _SC_NPROCESSORS_ONLN 0x61

typedef long ssize_t, pthread_t;
typedef struct file FILE;
typedef struct folder DIR;
struct dirent {
  unsigned long long d_ino, d_off;
  unsigned short d_reclen;
  unsigned char d_type;
  char d_name[256];
};
typedef struct {
  long long room[16];
} pthread_attr_t, pthread_mutex_t, pthread_cond_t, sigset_t;
typedef struct {
  unsigned long bits[1024 / (8 * sizeof(long))];
} cpu_set_t;

int* __errno(void);
void *malloc(size_t), *calloc(size_t, size_t), *realloc(void*, size_t);
void free(void*);
void qsort(void*, size_t, size_t, int (*)(const void*, const void*));
float expf(float);
double exp(double), log(double), pow(double, double);
char* getenv(const char*);
long long strtoll(const char*, char**, int);

void *memcpy(void*, const void*, size_t), *memset(void*, int, size_t);
int memcmp(const void*, const void*, size_t), strcmp(const char*, const char*);
int strcasecmp(const char*, const char*), strncmp(const char*, const char*, size_t);
size_t strlen(const char*), strcspn(const char*, const char*);
char *strcpy(char*, const char*), *strchr(const char*, int), *strrchr(const char*, int), *strerror(int);
char *strstr(const char*, const char*), *strsep(char**, const char*);

int snprintf(char*, size_t, const char*, ...), vsnprintf(char*, size_t, const char*, va_list);
FILE* fopen(const char*, const char*);
char* fgets(char*, int, FILE*);
int fscanf(FILE*, const char*, ...), fclose(FILE*);

int open(const char*, int, ...), close(int), access(const char*, int);
int stat(const char*, struct stat*), fstat(int, struct stat*);
DIR* opendir(const char*);
struct dirent* readdir(DIR*);
int closedir(DIR*);
ssize_t read(int, void*, size_t);
void* mmap(void*, size_t, int, int, int, long);
int munmap(void*, size_t), madvise(void*, size_t, int);

void *dlopen(const char*, int), *dlsym(void*, const char*);
int dlclose(void*);
char* dlerror(void);

int pthread_attr_init(pthread_attr_t*), pthread_attr_destroy(pthread_attr_t*);
int pthread_attr_setstacksize(pthread_attr_t*, size_t);
int pthread_create(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*), pthread_join(pthread_t, void**);
int pthread_setname_np(pthread_t, const char*);
pthread_t pthread_self(void);
int pthread_mutex_init(pthread_mutex_t*, const void*), pthread_mutex_lock(pthread_mutex_t*);
int pthread_mutex_unlock(pthread_mutex_t*), pthread_cond_init(pthread_cond_t*, const void*);
int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*), pthread_cond_broadcast(pthread_cond_t*);
int sigfillset(sigset_t*), sigdelset(sigset_t*, int), pthread_sigmask(int, const sigset_t*, sigset_t*);

int sched_getaffinity(int, size_t, cpu_set_t*), sched_setaffinity(int, size_t, const cpu_set_t*), sched_yield(void);
int getpid(void), clock_gettime(int, struct timespec*);
long sysconf(int);
unsigned long getauxval(unsigned long);

#endif
