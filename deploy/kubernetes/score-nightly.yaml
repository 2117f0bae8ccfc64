# Scores what is new on the cluster of ray-cluster.yaml. The pod succeeds or fails as the job does.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: cxrflow-score-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2 # A repeat scores only what the failed attempt left.
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - name: submit
              image: cxrflow:cpu
              command: [cxrflow, submit, --address, "http://cxrflow-head-svc:8265", --]
              args:
                - score
                - s3://xrays/incoming
                - --store=s3://xrays/store
                - --model=triage
                - --out=s3://xrays/scores/latest.parquet
                - --device=cpu
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: { name: cxrflow-token, key: auth_token }
              resources:
                requests: { cpu: 250m, memory: 512Mi }
                limits: { cpu: "1", memory: 1Gi }
