# Adds a decision log, a trainer that follows it, and `actserve watch`. List it under `components` to turn it on.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - log.yaml
  - follower.yaml
  - watch.yaml
configMapGenerator:
  - name: actserve-learning
    literals:
      - POLICY=cartpole-a2c
      - LOG=/decisions
      - ACTSERVE_MODELS=/models
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: actserve }
      spec:
        template:
          spec:
            securityContext: { fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
            containers:
              - name: server
                env:
                  - name: ACTSERVE_DECISIONS
                    valueFrom: { configMapKeyRef: { name: actserve-learning, key: LOG } }
                volumeMounts:
                  - { name: decisions, mountPath: /decisions }
            volumes:
              - name: decisions
                persistentVolumeClaim: { claimName: actserve-decisions }
