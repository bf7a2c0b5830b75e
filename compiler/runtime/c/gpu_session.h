/* A model's memory and kernels on a GPU. Weights and the arena stay there; only inputs and outputs travel. */
#ifndef NEO_GPU_SESSION_H_
#define NEO_GPU_SESSION_H_

#include <stdbool.h>

#include "blocks.h"
#include "neo_abi.h"

typedef struct neo_gpu neo_gpu;

neo_gpu* neo_gpu_open(const neo_model* model, int index, const void* weights, int64_t weight_bytes);
void neo_gpu_close(neo_gpu* gpu);

/* Fails in a child that was forked after its parent opened a GPU. */
int neo_gpu_check_process(void);

/* Host memory for inputs and outputs. A forked child must not touch it, since the driver may share it or leave it out. */
int neo_gpu_reserve_host(neo_gpu* gpu, neo_block* block, int64_t bytes);
void neo_gpu_free_host(neo_gpu* gpu, neo_block* block);

/* The rest are called between these two. Call `end` even if `begin` fails. */
int neo_gpu_begin(neo_gpu* gpu);
void neo_gpu_end(neo_gpu* gpu);

/* Growing loses the content. */
int neo_gpu_reserve(neo_gpu* gpu, int space, int64_t bytes);
int neo_gpu_write(neo_gpu* gpu, int space, const void* data, int64_t bytes);
/* The data is there once `wait` returns. */
int neo_gpu_read(neo_gpu* gpu, void* data, neo_place place, int64_t bytes);
/* Calls the driver program. Where its sizes have been seen before, its kernels are launched as one recording. */
int neo_gpu_run(neo_gpu* gpu, neo_run* run, bool may_record);
int neo_gpu_launch(neo_gpu* gpu, int32_t call, int kernel, const neo_place* tensors, int count, const int64_t* sizes, int64_t groups);
/* Waits for the kernels and copies. `fault` gets 0, or a call's number times NEO_FAULT_KINDS plus its neo_fault. */
int neo_gpu_wait(neo_gpu* gpu, int32_t* fault);

#endif
