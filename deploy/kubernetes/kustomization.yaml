# kubectl apply -k deploy/kubernetes, once `images` names the images that you pushed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
# components: [learning] # to learn from traffic
images:
  - { name: actserve-client, newName: registry.example/actserve-client, newTag: 0.2.0 }
  - { name: actserve-server, newName: registry.example/actserve-server, newTag: 0.2.0 }
  - { name: actserve-trainer, newName: registry.example/actserve-trainer, newTag: 0.2.0 }
