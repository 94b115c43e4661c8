apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {DRAConsumableCapacity: true, DRAExtendedResource: true, ResourceHealthStatus: true}
address: 127.0.0.1
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
makeIPTablesUtilChains: false
resolvConf: ""
# Bookkeeping that would take much of the one emulated core.
cgroupsPerQOS: false
enforceNodeAllocatable: []
localStorageCapacityIsolation: false
