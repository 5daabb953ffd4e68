# Sets kube-proxy's conntrack sysctls, from a privileged container that ends before the daemon
# starts. Leave this out if the nodes set their own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- patch: |-
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      name: kube-sluice
    spec:
      template:
        spec:
          initContainers:
          - name: conntrack
            image: kube-sluice
            args: [--init-only]
            securityContext:
              privileged: true
              readOnlyRootFilesystem: true
            volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
