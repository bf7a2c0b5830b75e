/* Empty stand-ins for Android's libraries, to link against: they give an artifact the right dependencies, and make a
 * call to anything else fail at link time. They are never shipped. */
#define S(name) void name(void) {}
#define MATH(name) S(name) S(name##f)

#if defined(NEO_libc)
S(__errno) S(malloc) S(calloc) S(realloc) S(free) S(posix_memalign) S(abort) S(getenv) S(strtoll) S(qsort)
S(memcpy) S(memmove) S(memset) S(memcmp) S(memchr) S(strcmp) S(strlen) S(strcspn) S(strcpy) S(strchr) S(strrchr)
S(strerror) S(strstr) S(strsep) S(snprintf) S(vsnprintf) S(fopen) S(fgets) S(fscanf) S(fclose)
S(strcasecmp) S(strncmp) S(opendir) S(readdir) S(closedir)
S(open) S(close) S(access) S(stat) S(fstat) S(stat64) S(fstat64) S(read) S(mmap) S(munmap) S(madvise)
S(pthread_attr_init) S(pthread_attr_destroy) S(pthread_attr_setstacksize) S(pthread_create) S(pthread_join)
S(pthread_setname_np) S(pthread_self) S(pthread_mutex_init) S(pthread_mutex_lock) S(pthread_mutex_unlock)
S(pthread_cond_init) S(pthread_cond_wait) S(pthread_cond_broadcast) S(sigfillset) S(sigdelset) S(pthread_sigmask)
S(pthread_once) S(pthread_key_create) S(pthread_getspecific) S(pthread_setspecific)
S(sched_getaffinity) S(sched_setaffinity) S(sched_yield) S(getpid) S(clock_gettime) S(sysconf) S(getauxval)
#elif defined(NEO_libm)
MATH(exp) MATH(log) MATH(pow) MATH(sqrt) MATH(erf) MATH(fmod) MATH(fma) MATH(floor) MATH(ceil) MATH(trunc)
MATH(nearbyint) MATH(sin) MATH(cos) MATH(sincos) MATH(tan) MATH(sinh) MATH(cosh) MATH(tanh) MATH(asin) MATH(acos)
MATH(atan) MATH(asinh) MATH(acosh) MATH(atanh)
#elif defined(NEO_libdl)
S(dlopen) S(dlsym) S(dlclose) S(dlerror)
#endif
