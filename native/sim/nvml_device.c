/* The queries about one card. Each is named in the answers file as it is here, less the prefix. */
#include <stdio.h>

#include "nvml.h"

#define TEXT(query) \
    API nvmlDeviceGet##query(device_t device, char *text, unsigned size) \
    { \
        return device_text(device, #query, text, size); \
    }
#define NUMBER(query) \
    API nvmlDeviceGet##query(device_t device, unsigned *value) \
    { \
        return device_unsigned(device, #query, value); \
    }
#define NUMBER_BY_KIND(query) \
    API nvmlDeviceGet##query(device_t device, unsigned kind, unsigned *value) \
    { \
        return device_unsigned(device, with(#query, kind), value); \
    }
#define PAIR(query) \
    API nvmlDeviceGet##query(device_t device, unsigned *first, unsigned *second) \
    { \
        return device_pair(device, #query, first, second); \
    }

TEXT(UUID)
TEXT(Name)
TEXT(Serial)
NUMBER(MinorNumber)
NUMBER(Brand)
NUMBER(PowerUsage)
NUMBER(EnforcedPowerLimit)
NUMBER(FanSpeed)
NUMBER_BY_KIND(Temperature)
PAIR(CudaComputeCapability)
PAIR(MigMode)

API nvmlDeviceGetUtilizationRates(device_t device, unsigned rates[2])
{
    return device_pair(device, "UtilizationRates", &rates[0], &rates[1]);
}

struct temperature {
    unsigned version, sensor, celsius;
};

API nvmlDeviceGetTemperatureV(device_t device, struct temperature *temperature)
{
    if (temperature->version != (sizeof *temperature | 1u << 24))
        return ARGUMENT_VERSION_MISMATCH;
    return device_unsigned(device, with("TemperatureV", temperature->sensor),
                           &temperature->celsius);
}

API nvmlDeviceGetMemoryInfo(device_t device, u64 total_free_used[3])
{
    return device_numbers(device, "MemoryInfo", total_free_used, 3);
}

struct memory_v2 {
    unsigned version;
    u64 total_reserved_free_used[4];
};

API nvmlDeviceGetMemoryInfo_v2(device_t device, struct memory_v2 *memory)
{
    if (memory->version != (sizeof *memory | 2u << 24))
        return ARGUMENT_VERSION_MISMATCH;
    return device_numbers(device, "MemoryInfo_v2", memory->total_reserved_free_used, 4);
}

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

static int get_pci_info(device_t device, const char *query, struct pci_info *info)
{
    u64 address[3];
    int code = device_numbers(device, query, address, 3);
    if (code != OK)
        return code;
    unsigned domain = (uint16_t)address[0], bus = (uint8_t)address[1], slot = (uint8_t)address[2];
    *info = (struct pci_info){.domain = domain, .bus = bus, .device = slot};
    snprintf(info->legacy_bus_id, sizeof info->legacy_bus_id, "%04X:%02X:%02X.0", domain, bus, slot);
    snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:%02X.0", domain, bus, slot);
    return OK;
}

API nvmlDeviceGetPciInfo_v3(device_t device, struct pci_info *info)
{
    return get_pci_info(device, "PciInfo", info);
}
