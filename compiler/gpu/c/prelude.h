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
#define WARP 1 /* threads that can read each other's registers */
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
#define WARP 32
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

/* Rounds a value that the model holds in float32. The kernel fails at its end if one was too large. */
#define TO_HALF_OR_FAIL(x) (largest = fmax(largest, fabs(x)), to_half(x))
#define TOO_LARGE_FOR_HALF 65520.0f

/* Where a chunk of a tile lies in shared memory. The same chunk of any eight neighbouring rows falls in different banks. */
#define SWIZZLED(row, chunk, chunks) \
  ((row) * (chunks) + ((chunk) ^ (row) / ((chunks) < 8 ? 8 / (chunks) : 1) % ((chunks) < 8 ? (chunks) : 8)))

#define HOLD(held, place, source, valid) \
  for (int part = 0; part < sizeof(held) / sizeof(held.at[0]); part++) held.at[part] = 0; \
  if (valid) held = *(source)

#if __CUDA_ARCH__ >= 750
#define TENSOR_CORES 1
FUNCTION u32 shared_address(const void* place) {
  u32 address;
  asm("{ .reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide; }" : "=r"(address) : "l"(place));
  return address;
}

/* Loads four blocks of 8 x 8 halves. Each thread of the warp names one of their rows. */
FUNCTION void load_blocks(u32* blocks, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(shared_address(row))
               : "memory");
}

FUNCTION void multiply_blocks(float* totals, const u32* left, u32 right0, u32 right1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
               : "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3])
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));
}
#else
#define TENSOR_CORES 0
#endif

/* From Ampere on, a copy goes to shared memory without passing through registers, while the thread goes on. */
#if __CUDA_ARCH__ >= 800
#define DIRECT_COPIES 1
#define COPY_OR_HOLD(held, place, source, valid) \
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(place)), "l"(source), "r"(valid ? 16 : 0) : "memory")
#define COMMIT_COPIES() asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(unfinished) asm volatile("cp.async.wait_group %0;" ::"n"(unfinished) : "memory")
#else
#define DIRECT_COPIES 0
#define COPY_OR_HOLD HOLD
#define COMMIT_COPIES()
#define AWAIT_COPIES(unfinished)
#endif

/* From Hopper on, the runtime starts a kernel while the one before it still runs. Every thread of every kernel must
 * pass this before it touches anything but weights. */
#if __CUDA_ARCH__ >= 900
#define AWAIT_EARLIER_KERNELS() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define AWAIT_EARLIER_KERNELS()
#endif

/* For sizes, where a divisor of 0 counts as 1. */
FUNCTION int floor_quotient(int a, int b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
