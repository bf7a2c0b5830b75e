/* The C API of a neo-compile artifact. It is compatible with that of DLR 1.10.
 *
 * Every call takes a pointer to the handle. Unless noted, it returns 0, or -1 with the reason in DLRGetLastError().
 * A handle serves one thread at a time; separate handles may be used from separate threads.
 */
#ifndef DLR_H_
#define DLR_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(_WIN32)
#define DLR_DLL __attribute__((visibility("default")))
#elif defined(NEO_BUILDING_RUNTIME)
#define DLR_DLL __declspec(dllexport)
#else
#define DLR_DLL
#endif

#define DLR_MAJOR 1
#define DLR_MINOR 10
#define DLR_PATCH 1
#define DLR_MAKE_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define DLR_VERSION DLR_MAKE_VERSION(DLR_MAJOR, DLR_MINOR, DLR_PATCH)

typedef void* DLRModelHandle;
typedef void* (*DLRMallocFunctionPtr)(size_t);
typedef void (*DLRFreeFunctionPtr)(void*);
typedef void* (*DLRMemalignFunctionPtr)(size_t alignment, size_t size);

enum DLRModelElemType { HEXAGON_LIB, NEO_METADATA, TVM_GRAPH, TVM_LIB, TVM_PARAMS, RELAY_EXEC, TF2_SAVED_MODEL };

typedef struct ModelElem {
  enum DLRModelElemType type;
  const char* path;
  const void* data;
  size_t data_size;
} DLRModelElem;

/* Loading. model_path is the unpacked artifact, or a list of folders and files, separated as in PATH.
 * dev_type is 1 for the CPU, 2 for CUDA and 4 for OpenCL: GetDLRDeviceType tells which. dev_id chooses the GPU. */
DLR_DLL int CreateDLRModel(DLRModelHandle* handle, const char* model_path, int dev_type, int dev_id);
/* Needs TVM_LIB (compiled.so) and TVM_PARAMS (compiled.params), both by path. */
DLR_DLL int CreateDLRModelFromModelElem(DLRModelHandle* handle, const DLRModelElem* model_elems, size_t count,
                                        int dev_type, int dev_id);
/* Always fails. */
DLR_DLL int CreateDLRPipeline(DLRModelHandle* handle, int num_models, const char** model_paths, int dev_type, int dev_id);
/* Sets the handle to null. A null handle is fine. */
DLR_DLL int DeleteDLRModel(DLRModelHandle* handle);

/* Inputs. A free dimension, and with it the size, is -1 until the input is set. */
DLR_DLL int GetDLRNumInputs(DLRModelHandle* handle, int* num_inputs);
DLR_DLL int GetDLRInputName(DLRModelHandle* handle, int index, const char** name);
DLR_DLL int GetDLRInputType(DLRModelHandle* handle, int index, const char** type);
DLR_DLL int GetDLRInputSizeDim(DLRModelHandle* handle, int index, int64_t* size, int* dim);
DLR_DLL int GetDLRInputShape(DLRModelHandle* handle, int index, int64_t* shape);
/* Copies dense row-major data of the input's own type. An input with no free dimension takes any shape of the right
 * size. An XGBoost model takes too few columns, and treats the rest as missing. */
DLR_DLL int SetDLRInput(DLRModelHandle* handle, const char* name, const int64_t* shape, const void* input, int dim);
/* The same from a DLPack DLTensor. A tabular model also takes float64. Ask for the outputs' types after giving it
 * that, since they may then be float64 too. */
DLR_DLL int SetDLRInputTensor(DLRModelHandle* handle, const char* name, void* tensor);
/* Remembers the DLTensor's memory, and reads it at each run until the input is set again. */
DLR_DLL int SetDLRInputTensorZeroCopy(DLRModelHandle* handle, const char* name, void* tensor);
DLR_DLL int GetDLRInput(DLRModelHandle* handle, const char* name, void* input);

DLR_DLL int RunDLRModel(DLRModelHandle* handle);

/* Outputs. A free dimension, and with it the size, is -1 until a run has succeeded. */
DLR_DLL int GetDLRNumOutputs(DLRModelHandle* handle, int* num_outputs);
DLR_DLL int GetDLROutputName(DLRModelHandle* handle, int index, const char** name);
DLR_DLL int GetDLROutputIndex(DLRModelHandle* handle, const char* name, int* index);
DLR_DLL int GetDLROutputType(DLRModelHandle* handle, int index, const char** type);
DLR_DLL int GetDLROutputSizeDim(DLRModelHandle* handle, int index, int64_t* size, int* dim);
DLR_DLL int GetDLROutputShape(DLRModelHandle* handle, int index, int64_t* shape);
DLR_DLL int GetDLROutput(DLRModelHandle* handle, int index, void* out);
DLR_DLL int GetDLROutputByName(DLRModelHandle* handle, const char* name, void* out);
/* Valid until the next run. */
DLR_DLL int GetDLROutputPtr(DLRModelHandle* handle, int index, const void** out);
/* Copies into a DLTensor of the output's type and shape. */
DLR_DLL int GetDLROutputTensor(DLRModelHandle* handle, int index, void* tensor);
/* Gives a new DLManagedTensor; call its deleter. */
DLR_DLL int GetDLROutputManagedTensorPtr(DLRModelHandle* handle, int index, const void** tensor);

/* Weights are packed for the kernels, so none is offered. */
DLR_DLL int GetDLRNumWeights(DLRModelHandle* handle, int* num_weights);
DLR_DLL int GetDLRWeightName(DLRModelHandle* handle, int index, const char** name);

/* 0 restores the default: TVM_NUM_THREADS, or else the CPUs that affinity and the cgroup's quota allow. */
DLR_DLL int SetDLRNumThreads(DLRModelHandle* handle, int threads);
/* Pins each worker thread to one of the allowed CPUs. Off by default. */
DLR_DLL int UseDLRCPUAffinity(DLRModelHandle* handle, int use);

/* For inputs and working memory. Set Free, and Malloc or Memalign, before loading a model. */
DLR_DLL int SetDLRCustomAllocatorMalloc(DLRMallocFunctionPtr function);
DLR_DLL int SetDLRCustomAllocatorFree(DLRFreeFunctionPtr function);
DLR_DLL int SetDLRCustomAllocatorMemalign(DLRMemalignFunctionPtr function);

DLR_DLL int GetDLRHasMetadata(DLRModelHandle* handle, bool* has_metadata);
DLR_DLL int GetDLRBackend(DLRModelHandle* handle, const char** name);
DLR_DLL int GetDLRVersion(const char** version);
/* Returns the device type, or -1. */
DLR_DLL int GetDLRDeviceType(const char* model_path);
/* This thread's last error, in ASCII. */
DLR_DLL const char* DLRGetLastError(void);

/* Beyond DLR. */
enum NeoStatus {
  NEO_OK,             /* nothing has failed in this thread */
  NEO_BAD_CALL,       /* such as a null pointer, an unknown name, or a run before the inputs are set */
  NEO_BAD_INPUT,      /* the model cannot take these shapes or values */
  NEO_BAD_ARTIFACT,   /* the files are missing, damaged, or for another machine */
  NEO_NO_RESOURCES,   /* memory or file descriptors ran out, or NEO_MEMORY_LIMIT_MB would be passed */
  NEO_SYSTEM_FAILURE  /* the system or a GPU's driver failed in some other way */
};
/* The NeoStatus of this thread's last error. */
DLR_DLL int NeoGetLastStatus(void);
/* Makes later calls refer to another of the artifact's entries, which compiled.meta lists. The first is "main". */
DLR_DLL int NeoSelectEntry(DLRModelHandle* handle, const char* name);
/* Turns off DLR's lenience: inputs must then have, and outputs will have, exactly the shapes in compiled.meta. */
DLR_DLL int NeoUseExactShapes(DLRModelHandle* handle);
/* Makes the noise of the runs that follow repeatable, in a model that draws any. Each run draws afresh. */
DLR_DLL int NeoSetSeed(DLRModelHandle* handle, int64_t seed);
DLR_DLL int NeoGetNumThreads(DLRModelHandle* handle, int* threads);
/* Sets every input, runs, and copies out every output. `data` holds the inputs, one after another. `plan` holds each input's
 * dimensions, and then for each output an address and the dimensions expected. If those differ, the call returns 1, and
 * the outputs are to be read as usual. */
DLR_DLL int NeoRunPacked(DLRModelHandle* handle, const int64_t* plan, const void* data);
/* Like SetDLRInput, but the memory is read at each run, as with SetDLRInputTensorZeroCopy. */
DLR_DLL int NeoLendInput(DLRModelHandle* handle, const char* name, const int64_t* shape, const void* input, int dim);
/* The name of the CPU level whose code is in use, such as "avx2". */
DLR_DLL int NeoGetCpuLevel(DLRModelHandle* handle, const char** level);
/* Repeats the check that was made when compiling, from check.npz in `model_path`. `say` gets each line of the report, and
 * may be null. The call succeeds if the check could be run, and `passed` then has its result. */
DLR_DLL int NeoSelfTest(const char* model_path, void (*say)(const char* line), bool* passed);
/* The source layers of a kernel call, and its totals since NeoStartProfile: the multiplications and additions of their
 * convolutions and matrix products, and the seconds taken. Fails past the last call. */
DLR_DLL int NeoStartProfile(DLRModelHandle* handle);
DLR_DLL int NeoGetProfile(DLRModelHandle* handle, int call, const char** layers, double* operations, double* seconds);

#ifdef __cplusplus
}
#endif

#endif
