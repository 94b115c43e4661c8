apiVersion: v1
kind: Namespace
metadata:
  name: $namespace
  labels:
    pod-security.kubernetes.io/enforce: privileged # the plugin mounts the host's sockets
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sharepods.gpunode.io
spec:
  group: gpunode.io
  scope: Namespaced
  names: {kind: SharePod, plural: sharepods, singular: sharepod, shortNames: [shp]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
        scale:
          specReplicasPath: .spec.replicas
          statusReplicasPath: .status.replicas
          labelSelectorPath: .status.selector
      additionalPrinterColumns:
        - {name: Desired, type: integer, jsonPath: .spec.replicas}
        - {name: Current, type: integer, jsonPath: .status.replicas}
        - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
        - {name: Prewarm, type: integer, jsonPath: .spec.prewarm}
        - {name: Request, type: string, jsonPath: .metadata.annotations.kubeshare/gpu_request}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Replicas of a pod that each have the GPU share of its kubeshare/ annotations.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [podSpec]
              properties:
                podSpec: {type: object, x-kubernetes-preserve-unknown-fields: true}
                replicas: {type: integer, minimum: 0, maximum: 5000, default: 1}
                prewarm:
                  description: Spare pods, which run and hold their share but do not match the selector.
                  type: integer
                  minimum: 0
                  maximum: 1000
                  default: 0
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
            status:
              type: object
              properties:
                observedGeneration: {type: integer}
                selector: {type: string}
                replicas: {type: integer}
                readyReplicas: {type: integer}
                availableReplicas: {type: integer}
                updatedReplicas: {type: integer}
                prewarmPool: {type: array, items: {type: string}}
                pod2node: {type: object, additionalProperties: {type: string}}
                boundDeviceIDs:
                  description: Each scheduled pod's card, by its UUID.
                  type: object
                  additionalProperties: {type: string}
                node2Id:
                  description: The cards in use.
                  type: array
                  items:
                    type: object
                    properties: {node: {type: string}, gpu: {type: string}}
                usage:
                  description: By pod, the recent fraction of its card's time and the memory in use.
                  type: object
                  additionalProperties:
                    type: object
                    properties: {gpu: {type: number}, totalMemoryBytes: {type: integer}}
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpunode.io
spec:
  selectors:
    - cel:
        expression: device.driver == "gpunode.io" && device.attributes["gpunode.io"].type == "GPU"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.gpunode.io
spec:
  selectors:
    - cel:
        expression: device.driver == "gpunode.io" && device.attributes["gpunode.io"].type == "MIG"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: whole.gpunode.io
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel:
        # A card that another master has a share of is offered too, but not as a whole one.
        expression: >-
          device.driver == "gpunode.io" && device.attributes["gpunode.io"].type == "GPU"
          && device.attributes["gpunode.io"].whole
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpunode-controller, namespace: $namespace}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpunode-controller}
rules:
  - {apiGroups: [gpunode.io], resources: [sharepods], verbs: [list, watch]}
  - {apiGroups: [gpunode.io], resources: [sharepods/status], verbs: [patch]}
  - {apiGroups: [gpunode.io], resources: [sharepods/finalizers], verbs: [update]} # to own pods
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch, create, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpunode-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpunode-controller}
subjects: [{kind: ServiceAccount, name: gpunode-controller, namespace: $namespace}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpunode-controller, namespace: $namespace}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpunode-controller]
    verbs: [get, update]
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpunode-controller, namespace: $namespace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpunode-controller}
subjects: [{kind: ServiceAccount, name: gpunode-controller, namespace: $namespace}]
---
# Whoever may edit a namespace's workloads may edit its SharePods, and its viewers see them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpunode-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [gpunode.io]
    resources: [sharepods, sharepods/scale]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpunode-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [gpunode.io], resources: [sharepods, sharepods/scale], verbs: [get, list, watch]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpunode-controller, namespace: $namespace}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpunode-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpunode-controller}
    spec:
      serviceAccountName: gpunode-controller
      priorityClassName: system-cluster-critical
      containers:
        - name: controller
          image: $image
          command: [gpunode, kubernetes, controller, --namespace, $namespace]
          resources:
            requests: {cpu: 50m, memory: 96Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
