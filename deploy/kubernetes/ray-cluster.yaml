# Needs KubeRay 1.7 and two Secrets, cxrflow-token and cxrflow-s3: see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cxrflow
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: cxrflow-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # Its cores are for each job's driver, which commits rows and fits the heads.
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: cxrflow:cpu
            envFrom:
              - secretRef: { name: cxrflow-s3 }
            resources:
              requests: { cpu: "4", memory: 16Gi }
              limits: { cpu: "4", memory: 16Gi }
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-worker
              image: cxrflow:cpu
              envFrom:
                - secretRef: { name: cxrflow-s3 }
              resources:
                requests: { cpu: "8", memory: 24Gi }
                limits: { cpu: "8", memory: 24Gi }
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: ray-worker
              image: cxrflow:cuda
              envFrom:
                - secretRef: { name: cxrflow-s3 }
              resources:
                requests: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
                limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
---
# The token does not cover Ray's metrics ports. Other pods get the Jobs server alone, which it does.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cxrflow
spec:
  podSelector:
    matchLabels: { ray.io/cluster: cxrflow }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { ray.io/cluster: cxrflow }
    - from:
        - namespaceSelector: {}
      ports:
        - { protocol: TCP, port: 8265 }
