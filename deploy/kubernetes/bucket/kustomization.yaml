# The store is a bucket, so no volume is shared. Name the bucket and the images, create the secret, then
# kubectl apply -k deploy/kubernetes/bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - { name: actserve-server, newName: registry.example/actserve-server, newTag: 0.2.0 }
  - { name: actserve-trainer, newName: registry.example/actserve-trainer, newTag: 0.2.0 }
configMapGenerator:
  - name: actserve-store
    literals:
      - ACTSERVE_MODELS=s3://BUCKET/models
patches:
  # Credentials are variables such as AWS_ACCESS_KEY_ID. With a workload identity, neither secret is needed.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: actserve }
      spec:
        template:
          spec:
            containers:
              - name: server
                envFrom:
                  - configMapRef: { name: actserve-store }
                  - secretRef: { name: actserve-store-reader, optional: true }
                volumeMounts:
                  - { mountPath: /models, $patch: delete }
            volumes:
              - { name: models, $patch: delete }
  # The claim now holds only the job's checkpoints, so that it resumes after an eviction.
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: { name: actserve-train }
      spec:
        template:
          spec:
            containers:
              - name: trainer
                env:
                  - { name: ACTSERVE_WORK_DIR, value: /models }
                envFrom:
                  - configMapRef: { name: actserve-store }
                  - secretRef: { name: actserve-store-writer, optional: true }
  - target: { kind: PersistentVolumeClaim, name: actserve-models }
    patch: |
      - { op: replace, path: /spec/accessModes, value: [ReadWriteOnce] }
      - { op: replace, path: /metadata/name, value: actserve-runs }
