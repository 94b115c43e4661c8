/* The simulated driver's nvidia-smi. It finds NVML by name, as the real one does, and lists the
 * cards in the form of `nvidia-smi -L`. */
#include <dlfcn.h>
#include <stdio.h>

int main(void)
{
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!nvml) {
        fprintf(stderr, "nvidia-smi (simulated): %s\n", dlerror());
        return 12;
    }
    int (*init)(void) = dlsym(nvml, "nvmlInit_v2");
    int (*get_count)(unsigned *) = dlsym(nvml, "nvmlDeviceGetCount_v2");
    int (*get_handle)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*get_name)(void *, char *, unsigned) = dlsym(nvml, "nvmlDeviceGetName");
    int (*get_uuid)(void *, char *, unsigned) = dlsym(nvml, "nvmlDeviceGetUUID");

    unsigned count;
    int code = init();
    if (code || (code = get_count(&count))) {
        fprintf(stderr, "nvidia-smi (simulated): NVML failed with code %d\n", code);
        return code;
    }
    for (unsigned index = 0; index < count; index++) {
        void *device;
        char name[96], uuid[96];
        if (get_handle(index, &device) == 0 && get_name(device, name, sizeof name) == 0 &&
            get_uuid(device, uuid, sizeof uuid) == 0)
            printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
    }
    return 0;
}
