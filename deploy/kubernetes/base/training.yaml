# An account of its own, so that a cloud identity can give it only the access that it needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: actserve-trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: actserve-train
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 86400
  podFailurePolicy:
    rules:
      # An eviction is no failure, so it does not count towards backoffLimit. The next pod resumes.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      # Wrong input, or a policy that the gate refuses, would be so again.
      - action: FailJob
        onExitCodes: { operator: In, values: [2, 3] }
  template:
    metadata:
      labels: { app.kubernetes.io/name: actserve, app.kubernetes.io/component: trainer }
    spec:
      restartPolicy: Never
      serviceAccountName: actserve-trainer
      automountServiceAccountToken: false
      enableServiceLinks: false # they would arrive as ACTSERVE_* variables, which are options
      terminationGracePeriodSeconds: 60 # to score and publish the best policy so far
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: trainer
          image: actserve-trainer
          args: [train, a2c, CartPole-v1, --resume, --promote]
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: actserve-models }
        - name: tmp
          emptyDir: {}
