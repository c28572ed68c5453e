apiVersion: v1
kind: ServiceAccount
metadata:
  name: actserve-watch
---
# Not a Job: it exits with 0 when it is evicted, and a Job would take that for the end.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: actserve-watch
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: watch }
  template:
    metadata:
      labels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: watch }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      serviceAccountName: actserve-watch
      automountServiceAccountToken: false
      enableServiceLinks: false # they would arrive as ACTSERVE_* variables, which are options
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: watch
          image: actserve-client
          args:
            - watch
            - $(POLICY)
            - --promote
            - --decisions=$(LOG)
            - --metrics-address=0.0.0.0:9090
          envFrom:
            - configMapRef: { name: actserve-learning }
          ports:
            - { name: metrics, containerPort: 9090 }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 2Gi }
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
