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
# A node's events belong in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpunode-plugin-events, namespace: default}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpunode-plugin-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpunode-plugin-events}
subjects: [{kind: ServiceAccount, name: gpunode-plugin, namespace: $namespace}]
---
# RBAC cannot say "its own node" or "one annotation", so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpunode-plugin}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE]}
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: the-plugin
      expression: >-
        request.userInfo.username == "system:serviceaccount:" + $namespace + ":gpunode-plugin"
  variables:
    - {name: isNode, expression: request.kind.kind == "Node"}
    - {name: isSlice, expression: request.kind.kind == "ResourceSlice"}
    - {name: new, expression: 'dyn(request.operation == "DELETE" ? oldObject : object)'}
    - {name: old, expression: dyn(oldObject)}
    - name: node
      expression: >-
        variables.isNode ? request.name
        : variables.isSlice ? variables.new.spec.?nodeName.orValue("")
        : request.name.replace("usage-", "", 1)
  validations:
    - message: the plugin may write only for its own node
      # A pod's token names its node. One that an admin made for a kubeconfig may name none.
      expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
        .all(own, own == variables.node)
    - message: the plugin may write only the slices of gpunode.io
      expression: '!variables.isSlice || variables.new.spec.driver == "gpunode.io"'
    - message: the plugin may write only the ConfigMap usage-NODE
      expression: variables.isNode || variables.isSlice || request.name.startsWith("usage-")
    - message: the plugin may change only a node's kubeshare/gpu_info
      expression: >-
        !variables.isNode || variables.new.spec == variables.old.spec
        && variables.new.metadata.?labels == variables.old.metadata.?labels
        && variables.new.metadata.?finalizers == variables.old.metadata.?finalizers
        && variables.new.metadata.?ownerReferences == variables.old.metadata.?ownerReferences
        && [variables.new, variables.old].all(node, node.metadata.?annotations.orValue({}).all(key,
          key == "kubeshare/gpu_info"
          || variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpunode-plugin}
spec: {policyName: gpunode-plugin, validationActions: [Deny]}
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
