# Every server writes to it, so the storage class must allow many writers.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: actserve-decisions
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }
