# The store is a bucket, so no volume is shared. Name the bucket and the images, create the secret, then
# kubectl apply -k deploy/kubernetes/bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
# components: [../learning] # to learn from traffic
images:
  - { name: actserve-client, newName: registry.example/actserve-client, newTag: 0.2.0 }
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
                  - { mountPath: /decisions, $patch: delete }
            volumes:
              - { name: models, $patch: delete }
              - { name: decisions, $patch: delete }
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
  # The rest applies only with the component `learning`.
  - target: { kind: ConfigMap, name: actserve-learning }
    patch: |
      - { op: replace, path: /data/LOG, value: "s3://BUCKET/decisions" }
      - { op: remove, path: /data/ACTSERVE_MODELS }
  - target: { kind: PersistentVolumeClaim, name: actserve-decisions }
    patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: actserve-decisions }
      $patch: delete
  - target: { kind: Deployment, name: actserve-(follower|watch) }
    patch: |
      - op: replace
        path: /spec/template/spec/volumes
        value: [{ name: tmp, emptyDir: {} }]
      - op: replace
        path: /spec/template/spec/containers/0/volumeMounts
        value: [{ name: tmp, mountPath: /tmp }]
      - op: add
        path: /spec/template/spec/containers/0/env
        value: [{ name: ACTSERVE_WORK_DIR, value: /tmp }]
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: { configMapRef: { name: actserve-store } }
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: { secretRef: { name: actserve-store-writer, optional: true } }
