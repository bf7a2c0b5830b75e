/* The few words in which CUDA and OpenCL differ. */
#ifdef __OPENCL_VERSION__
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define FUNCTION
#define GLOBAL __global
#define SHARED __local
#define SHARED_POINTER __local
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define THREAD ((int)get_local_id(0))
#define GROUP ((int)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define FLOAT_FROM_BITS as_float
#define RECORD_FIRST(place, value) atomic_cmpxchg(place, 0, value)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define FUNCTION static __device__ inline
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define SHARED_POINTER
#define ALIGNED(bytes) __align__(bytes)
#define THREAD ((int)threadIdx.x)
#define GROUP ((int)blockIdx.x)
#define BARRIER() __syncthreads()
#define FLOAT_FROM_BITS __int_as_float
#define RECORD_FIRST(place, value) atomicCAS(place, 0, value)
#endif

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

/* Neighbouring elements, which one instruction moves. */
#define PACK(T, n) typedef struct ALIGNED(sizeof(T) * n < 16 ? sizeof(T) * n : 16) { T at[n]; } T##_x##n;
#define PACKS(T) PACK(T, 1) PACK(T, 2) PACK(T, 4) PACK(T, 8) PACK(T, 16)
PACKS(i8) PACKS(i16) PACKS(i32) PACKS(i64) PACKS(u8) PACKS(u16) PACKS(u32) PACKS(u64) PACKS(float)
#if !defined(__OPENCL_VERSION__) || defined(cl_khr_fp64)
PACKS(double)
#endif

#define INFINITE FLOAT_FROM_BITS(0x7f800000)
#define NOT_A_NUMBER FLOAT_FROM_BITS(0x7fc00000)
#define FAIL(kind) RECORD_FIRST(fault, call * FAULT_KINDS + (kind))

#ifdef __OPENCL_VERSION__
float from_half(u16 bits) { return vload_half(0, (const half*)&bits); }

u16 to_half(float x) {
  u16 bits;
  vstore_half(x, 0, (half*)&bits);
  return bits;
}
#else
FUNCTION float from_half(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FUNCTION u16 to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

/* Where a chunk of a tile lies in shared memory. The same chunk of any eight neighbouring rows falls in different banks. */
#define SWIZZLED(row, chunk, chunks) \
  ((row) * (chunks) + ((chunk) ^ (row) / ((chunks) < 8 ? 8 / (chunks) : 1) % ((chunks) < 8 ? (chunks) : 8)))

/* For sizes, where a divisor of 0 counts as 1. */
FUNCTION int floor_quotient(int a, int b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
