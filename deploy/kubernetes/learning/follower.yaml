apiVersion: v1
kind: ServiceAccount
metadata:
  name: actserve-follower
---
# Not a Job: it exits with 0 when it is evicted, and a Job would take that for the end.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: actserve-follower
spec:
  replicas: 1
  strategy: { type: Recreate } # a policy has one follower at a time
  selector:
    matchLabels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: follower }
  template:
    metadata:
      labels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: follower }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      serviceAccountName: actserve-follower
      automountServiceAccountToken: false
      enableServiceLinks: false # they would arrive as ACTSERVE_* variables, which are options
      terminationGracePeriodSeconds: 60 # to save what it has learnt
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: follower
          image: actserve-trainer
          args:
            - train
            - ppo
            - --follow
            - --name=$(POLICY)
            - --canary=10
            - --decisions=$(LOG)
            - --metrics-address=0.0.0.0:9090
          envFrom:
            - configMapRef: { name: actserve-learning }
          ports:
            - { name: metrics, containerPort: 9090 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: decisions, mountPath: /decisions, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: actserve-models }
        - name: decisions
          persistentVolumeClaim: { claimName: actserve-decisions }
        - name: tmp
          emptyDir: {}
