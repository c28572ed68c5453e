# The storage class must allow many writers, and have atomic renames and hard links, as NFS and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: actserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 5Gi }
