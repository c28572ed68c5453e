# An account of its own, so that a cloud identity can give it only the access that it needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: actserve-server
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: actserve
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: server }
  # Clients find pods through DNS, which clusters cache for 30 s. An old pod must stay until its successor can be found.
  minReadySeconds: 35
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: server }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      serviceAccountName: actserve-server
      automountServiceAccountToken: false
      enableServiceLinks: false # they would arrive as ACTSERVE_* variables, which are options
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: server }
      containers:
        - name: server
          image: actserve-server
          args:
            - serve
            - --address=0.0.0.0:50051
            - --metrics-address=0.0.0.0:9090
            # Clients look for new pods only when they connect. Take this out behind a proxy or a mesh.
            - --max-connection-age=60
            # Time for the cluster to stop sending calls to a pod that is ending.
            - --drain=5
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9090 }
          # Kubernetes' gRPC probes cannot speak TLS. The metrics port never has it.
          startupProbe:
            httpGet: { port: metrics, path: /live }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { port: metrics, path: /live }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { port: metrics, path: /ready }
            periodSeconds: 2
            timeoutSeconds: 3
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: actserve-models }
        - name: tmp
          emptyDir: {}
---
# Headless, so that its name resolves to every ready pod. A cluster IP balances connections, and gRPC keeps only one.
apiVersion: v1
kind: Service
metadata:
  name: actserve
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: server }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: actserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: server }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: actserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: actserve }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
