# kubectl apply -k deploy/kubernetes, once `images` names the images that you pushed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
images:
  - { name: actserve-server, newName: registry.example/actserve-server, newTag: 0.2.0 }
  - { name: actserve-trainer, newName: registry.example/actserve-trainer, newTag: 0.2.0 }
