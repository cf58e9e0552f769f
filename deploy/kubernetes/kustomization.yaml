# Edit customer.toml and the image's name, make the Secret, and apply:
#   kubectl create secret generic scd-stream --from-env-file=secrets.env    (SHOP_URL and WAREHOUSE_URL)
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [workers.yaml, apply.yaml]
labels:
  - pairs: { app.kubernetes.io/name: scd-stream }
    includeSelectors: true
images:
  - { name: scd-stream, newName: scd-stream, newTag: 0.1.0 }
configMapGenerator:
  # The name gets a hash of the content, so an edit rolls the pods.
  - name: scd-stream
    files: [customer.toml]
