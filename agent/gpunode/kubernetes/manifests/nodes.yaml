apiVersion: v1
kind: ServiceAccount
metadata: {name: gpunode-plugin, namespace: $namespace}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpunode-plugin}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [get]} # to see which shares meet in a container
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpunode-plugin}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpunode-plugin}
subjects: [{kind: ServiceAccount, name: gpunode-plugin, namespace: $namespace}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpunode-plugin, namespace: $namespace}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpunode-plugin, namespace: $namespace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpunode-plugin}
subjects: [{kind: ServiceAccount, name: gpunode-plugin, namespace: $namespace}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpunode-plugin, namespace: $namespace}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpunode-plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpunode-plugin}
    spec:
      serviceAccountName: gpunode-plugin
      priorityClassName: system-node-critical
      nodeSelector: {gpunode.io/agent: "true"} # label the nodes that run the agent
      tolerations: [{operator: Exists}] # without it, a node's GPU pods cannot even be deleted
      containers:
        - name: plugin
          image: $image
          command: [gpunode, kubernetes, plugin, --namespace, $namespace]
          args: [--node-name, "$$(NODE_NAME)"]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 20m, memory: 96Mi}
          securityContext:
            runAsUser: 0 # as which the agent's socket admits it
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t} # to use the host's sockets
          volumeMounts:
            # The folder, since a restarted agent makes a new socket.
            - {name: agent, mountPath: /run/gpunode, readOnly: true}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            # The kubelet is told this path, so it must be the same as on the host.
            - {name: plugin, mountPath: /var/lib/kubelet/plugins/gpunode.io}
      volumes:
        - name: agent
          hostPath: {path: /run/gpunode, type: Directory}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: plugin
          hostPath: {path: /var/lib/kubelet/plugins/gpunode.io, type: DirectoryOrCreate}
