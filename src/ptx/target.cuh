// Which instructions device code may use. A file named *.sm90.cu is compiled for Hopper alone; every other
// .cu file is also compiled with the instructions of sm_80, for all other GPUs.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define SAMEBITS_HOPPER_CODE 0
#else
#define SAMEBITS_HOPPER_CODE 1
#endif
