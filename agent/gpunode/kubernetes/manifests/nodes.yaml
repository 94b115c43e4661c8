apiVersion: v1
kind: ServiceAccount
metadata: {name: gpunode-plugin, namespace: $namespace}
