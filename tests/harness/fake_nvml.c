/* Two cards behind NVML's C interface. The second is busy, or lost if FAKE_LOST is set.
   The first has the faults in FAKE_ECC, FAKE_REMAP_PENDING, FAKE_REMAP_FAILED and FAKE_CLOCK_REASONS.
   Both have the marks of a healthy old card: corrected errors, old uncorrectable ones, and remapped rows. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, TOO_SMALL = 7, LOST = 15 };
typedef intptr_t card; /* its index plus one */
typedef struct { char old_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } pci;
typedef struct { uint64_t total, free, used; } memory;
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } process;

int nvmlInitWithFlags(unsigned flags) { return getenv("FAKE_INIT") ? atoi(getenv("FAKE_INIT")) : OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "some error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(card c, unsigned *count) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeMode(card c, int *mode) { *mode = 0; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *c) {
    *c = index + 1;
    return index == 1 && getenv("FAKE_LOST") ? LOST : OK;
}

int nvmlDeviceGetPciInfo_v3(card c, pci *info) {
    snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", 0x3A + (int)c);
    return OK;
}

int nvmlDeviceGetName(card c, char *name, unsigned size) {
    snprintf(name, size, "NVIDIA H100 80GB HBM3");
    return OK;
}

int nvmlDeviceGetUUID(card c, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08d-aaaa-bbbb-cccc-dddddddddddd", (int)c);
    return OK;
}

int nvmlDeviceGetMemoryInfo(card c, memory *info) {
    info->total = 80ULL << 30;
    info->used = c == 2 ? 72ULL << 30 : 0;
    info->free = info->total - info->used;
    return OK;
}

static unsigned long fault(card c, const char *name) { return c == 1 && getenv(name) ? strtoul(getenv(name), 0, 0) : 0; }

int nvmlDeviceGetTotalEccErrors(card c, int is_uncorrected, int is_lifetime, uint64_t *count) {
    *count = is_uncorrected && !is_lifetime ? fault(c, "FAKE_ECC") : 7;
    return OK;
}

int nvmlDeviceGetRemappedRows(card c, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 2;
    *pending = fault(c, "FAKE_REMAP_PENDING");
    *failed = fault(c, "FAKE_REMAP_FAILED");
    return OK;
}

/* The call's older name, as in a driver before 535. The lowest bit says that the card is idle. */
int nvmlDeviceGetCurrentClocksThrottleReasons(card c, uint64_t *reasons) {
    *reasons = fault(c, "FAKE_CLOCK_REASONS") | 1;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(card c, unsigned *count, process *list) {
    unsigned room = *count;
    *count = c == 2;
    if (room < *count) return TOO_SMALL;
    if (*count) list[0] = (process){4242, 72ULL << 30, -1, -1};
    return OK;
}
