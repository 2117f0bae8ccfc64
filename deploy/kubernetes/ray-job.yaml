# One training on the cluster of ray-cluster.yaml, with the cxrflow that is in its image.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cxrflow-fine-tune
spec:
  clusterSelector:
    ray.io/cluster: cxrflow
  entrypoint: >-
    cxrflow run s3://xrays/training --store s3://xrays/store
    --recipe augmented-ensemble --name triage --device cuda
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: cxrflow:cpu
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { cpu: "1", memory: 1Gi }
